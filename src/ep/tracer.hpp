#pragma once

#include <memory>
#include <utility>

#include "ep/operation.hpp"
#include "observe/hooks.hpp"

namespace tokenferry::ep {

/// Tells an observer what one rank of a group does, on either back end. The `Agreement`, and
/// whatever moves the rows, add what only they know to `Operation::trace`.
class Tracer {
 public:
  /// Times are those of `backend`'s streams.
  Tracer(observe::Group group, std::shared_ptr<device::Backend> backend)
      : backend_(std::move(backend)), group_(std::make_shared<observe::Group>(std::move(group))) {}

  void join() const {
    if (observe::on()) observe::post({observe::Joined{group_}});
  }

  /// `cause` is empty unless the group broke.
  void leave(const std::string& cause) const {
    if (observe::on()) observe::post({observe::Left{group_, cause}});
  }

  /// What is captured in a graph has not happened, so it gets no trace.
  void start(Operation& operation, Stream stream) const {
    if (!observe::on() || backend_->capture(stream) != 0) return;
    operation.trace = std::make_unique<observe::ExpertCall>(
        observe::ExpertCall{group_, operation.name, calls_ + 1, operation.routing->tokens});
    operation.trace->start.begin = observe::now(*backend_, stream);
  }

  void started(Operation& operation, Stream stream) {
    ++calls_;
    if (operation.trace) operation.trace->start.end = observe::now(*backend_, stream);
  }

  void finish(Operation& operation, Stream stream) const {
    if (operation.trace) operation.trace->finish.begin = observe::now(*backend_, stream);
  }

  void finished(Operation& operation, Stream stream) const {
    const auto trace = std::move(operation.trace);
    if (!trace || operation.failure) return;
    // A static group's kernels wait for the rows in the finish.
    if (trace->received.empty()) trace->arrived = trace->start.end;
    if (trace->finish.begin.time == observe::Time{}) {  // Nobody has waited for the call.
      trace->finish = {{trace->received_at()}, {trace->received_at()}};
    } else {
      trace->finish.end = observe::now(*backend_, stream);
    }
    observe::post({std::move(*trace), backend_});
  }

 private:
  std::shared_ptr<device::Backend> backend_;
  std::shared_ptr<const observe::Group> group_;
  std::int64_t calls_ = 0;
};

}  // namespace tokenferry::ep
