#pragma once

#include <span>

#include "ep/header.hpp"

// Kernels index memory by counts and slots, so those from another host are checked first. These
// functions throw IntegrityError.
namespace tokenferry::ep {

void validate_header(const Shape& shape, std::int64_t max_tokens, int origin, const Header& header);
/// The part of that for a dispatch's count of each bin.
void validate_counts(const Shape& shape, std::int64_t max_tokens, int origin,
                     std::span<const std::int32_t> counts);

/// The slots must be numbered just as routing numbers them, and add up to the `announced` counts,
/// for the experts of `owners`. Those of other ranks are only required to exist.
void validate_slots(const Shape& shape, int origin, const std::int32_t* announced,
                    std::span<const Slot> slots, std::span<const int> owners);

}  // namespace tokenferry::ep
