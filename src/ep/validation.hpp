#pragma once

#include <span>

#include "ep/header.hpp"

// Kernels index memory by counts and slots, so those from another host are checked first. Both
// functions throw IntegrityError.
namespace tokenferry::ep {

void validate_header(const Shape& shape, std::int64_t max_tokens, int origin, const Header& header);

/// The slots must be numbered just as routing numbers them, and add up to the header's counts, for
/// the experts of `owners`. Those of other ranks are only required to exist.
void validate_slots(const Shape& shape, int origin, const Header& header,
                    std::span<const Slot> slots, std::span<const int> owners);

}  // namespace tokenferry::ep
