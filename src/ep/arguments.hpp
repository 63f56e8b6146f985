#pragma once

#include "ep/engine.hpp"
#include "fabric/handshake.hpp"

// The rules for what callers pass. Each function throws InvalidArgument and has no other effect.
namespace tokenferry::ep {

void check_options(const ExpertGroupOptions& options, std::int64_t expert_rows,
                   const Collective& collective);

/// The options that all ranks must share.
fabric::Settings shared_settings(const ExpertGroupOptions& options, std::int64_t expert_rows);

/// The rows of a static group's batch.
std::int64_t fixed_rows(const ExpertGroupOptions& options, int ranks);

void check_dispatch(const ExpertGroupOptions& options, const DispatchRequest& request);

void check_followup(const ExpertGroupOptions& options, const char* operation, Call call,
                    const Followup& request);

void check_padded(const ExpertGroupOptions& options, std::int64_t expert_rows, int local_experts,
                  const DispatchRequest& request);
void check_late_weights(const ExpertGroupOptions& options, std::int64_t expert_rows,
                        const Followup& request);

[[noreturn]] void refuse_id(const ExpertGroupOptions& options, BadId bad);

}  // namespace tokenferry::ep
