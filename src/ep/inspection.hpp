#pragma once

#include <span>

#include "ep/note.hpp"

// Kernels index memory by counts and slots, so those from another host are checked first. Both
// functions throw IntegrityError.
namespace tokenferry::ep {

void inspect_note(const Shape& shape, std::int64_t max_tokens, int origin, const Note& note);

/// The slots must be numbered just as routing numbers them, and add up to the note's counts, for
/// the experts of `owners`. Those of other ranks are only required to exist.
void inspect_slots(const Shape& shape, int origin, const Note& note, std::span<const Slot> slots,
                   std::span<const int> owners);

}  // namespace tokenferry::ep
