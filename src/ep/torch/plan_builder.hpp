#pragma once

#include <span>

#include "ep/torch/gather_plan.hpp"

namespace tokenferry::ep {

/// What the host knows of a dispatch once headers and slots have been exchanged.
struct PlanInputs {
  const plan::Hosts& hosts;
  Headers headers;
  const ResolveArgs& resolved;                   ///< With its results, and each origin's slots.
  std::span<const std::int32_t> by_destination;  ///< This rank's token for each row of its outbox.
  std::int64_t tile_terms;                       ///< About how many terms a `SumTile` may have.
};

/// Fills in what a gather plan adds to its routing.
void build_gather_plan(const PlanInputs& inputs, GatherPlan& gather_plan);

/// This rank's rows for `to`, in an outbox that is sorted by destination.
Run run_for(const Shape& shape, const plan::Hosts& hosts, const Header& own, int to);

}  // namespace tokenferry::ep
