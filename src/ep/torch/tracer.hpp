#pragma once

#include <algorithm>
#include <chrono>
#include <memory>
#include <string>
#include <utility>

#include "ep/operation.hpp"
#include "ep/torch/gather_plan.hpp"
#include "observe/hooks.hpp"

namespace tokenferry::ep {

/// Tells an observer what a `Router`'s group does, as `Tracer` does for an engine's. All times
/// are the host's.
class TorchTracer {
 public:
  explicit TorchTracer(observe::Group group)
      : group_(std::make_shared<observe::Group>(std::move(group))) {}

  void join() const {
    if (observe::on()) observe::post({observe::Joined{group_}});
  }

  void leave(const std::string& cause) const {
    if (observe::on()) observe::post({observe::Left{group_, cause}});
  }

  void start(Operation& operation) const {
    if (!observe::on()) return;
    operation.trace = std::make_unique<observe::ExpertCall>(
        observe::ExpertCall{group_, operation.name, calls_ + 1, operation.routing->tokens});
    operation.trace->start.begin = {observe::Clock::now()};
  }

  void started(Operation& operation) {
    ++calls_;
    if (operation.trace) operation.trace->start.end = {observe::Clock::now()};
  }

  static void agreed(observe::ExpertCall& trace, Headers headers, observe::Time posted,
                     std::chrono::nanoseconds waited) {
    trace.agreed = posted + waited;
    trace.waited = waited;
    for (const Header* header : headers) {
      // Another host's header may hold any number.
      const auto earlier = std::clamp<std::int64_t>(header->waited, 0, std::int64_t{1} << 50);
      trace.earlier_waits.emplace_back(std::chrono::nanoseconds(earlier));
    }
  }

  static void arrived(Operation& operation, const GatherPlan& gather_plan, Seconds network,
                      std::int64_t network_bytes) {
    if (!operation.trace) return;
    observe::ExpertCall& trace = *operation.trace;
    std::int64_t row_bytes = 0;
    for (const Plane& plane : operation.payload.planes) row_bytes += plane.bytes();
    trace.received.resize(gather_plan.shape.ranks());
    for (const Hop& hop : (operation.to_experts() ? gather_plan.out : gather_plan.back).hops) {
      for (int rank = 0; rank < gather_plan.shape.ranks(); ++rank) {
        trace.received[rank] += hop.received[rank] * row_bytes;
      }
    }
    trace.network = network;
    trace.network_bytes = network_bytes;
    trace.arrived = {observe::Clock::now()};
  }

  static void finish(Operation& operation) {
    if (operation.trace) operation.trace->finish.begin = {observe::Clock::now()};
  }

  /// A call whose rows never arrived leaves no trace. One that nobody waited for does.
  static void finished(Operation& operation) {
    const auto trace = std::move(operation.trace);
    if (!trace || trace->received.empty()) return;
    const bool awaited = trace->finish.begin.time != observe::Time{};
    trace->finish.end = {awaited ? observe::Clock::now() : trace->received_at()};
    if (!awaited) trace->finish.begin = trace->finish.end;
    observe::post({std::move(*trace)});
  }

 private:
  std::shared_ptr<const observe::Group> group_;
  std::int64_t calls_ = 0;
};

}  // namespace tokenferry::ep
