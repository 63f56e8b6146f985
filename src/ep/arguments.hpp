#pragma once

#include "fabric/handshake.hpp"
#include "tokenferry/expert_group.hpp"

// The rules for what callers pass. Each function throws InvalidArgument and has no other effect.
namespace tokenferry::ep {

void check_options(const ExpertGroupOptions& options, const Collective& collective);

/// The options that all ranks must share.
fabric::Settings shared_settings(const ExpertGroupOptions& options);

void check_dispatch(const ExpertGroupOptions& options, const TensorView& x, const TensorView& ids,
                    const TensorView& weights);

void check_combine(const ExpertGroupOptions& options, const TensorView& expert_out,
                   std::int64_t rows);

}  // namespace tokenferry::ep
