#pragma once

#include "ep/operation.hpp"
#include "fabric/handshake.hpp"
#include "tokenferry/expert_group.hpp"

// The rules for what callers pass, on either back end. A function that finds one broken throws
// InvalidArgument, and has changed nothing that lasts.
namespace tokenferry::ep {

Shape checked_shape(const ExpertGroupOptions& options, std::int64_t expert_rows,
                    const Collective& collective);

/// The options that all ranks must share.
fabric::Settings shared_settings(const ExpertGroupOptions& options, std::int64_t expert_rows);

/// The rows of a static group's batch.
std::int64_t fixed_rows(const ExpertGroupOptions& options, int ranks);

/// Checks a dispatch, and describes it in `operation`. Its `new_routing` has the group and shape.
void read_dispatch(const ExpertGroupOptions& options, const DispatchRequest& request,
                   Operation& operation);
/// The same for a call that follows a dispatch of `group`.
void read_followup(const ExpertGroupOptions& options, const void* group, Call call,
                   const Followup& request, Operation& operation);

void check_padded(const ExpertGroupOptions& options, std::int64_t expert_rows, int local_experts,
                  const DispatchRequest& request);
void check_late_weights(const ExpertGroupOptions& options, std::int64_t expert_rows,
                        const Followup& request);

[[noreturn]] void refuse_id(const ExpertGroupOptions& options, BadId bad);

}  // namespace tokenferry::ep
