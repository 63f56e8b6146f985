#pragma once

#include <span>

#include "ep/hosted/itinerary.hpp"

namespace tokenferry::ep {

/// What the host knows of a dispatch once notes and slots have been traded.
struct Findings {
  const plan::Hosts& hosts;
  Notes notes;
  const ResolveArgs& resolved;            ///< With its results, and each origin's slots.
  std::span<const std::int32_t> by_legs;  ///< This rank's token for each row of its outbox.
  std::int64_t piece_terms;               ///< About how many terms a `Piece` may have.
};

/// Fills in what an itinerary adds to its routing.
void list_itinerary(const Findings& findings, Itinerary& itinerary);

/// This rank's rows for `to`, in an outbox that holds one leg after another.
Run leg_to(const Shape& shape, const plan::Hosts& hosts, const Note& own, int to);

}  // namespace tokenferry::ep
