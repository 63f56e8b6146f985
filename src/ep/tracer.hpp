#pragma once

#include <memory>
#include <utility>

#include "ep/context.hpp"
#include "ep/operation.hpp"
#include "observe/hooks.hpp"

namespace tokenferry::ep {

/// Tells an observer what one rank of a group does. An exchange adds what only it knows to
/// `Operation::trace`.
class Tracer {
 public:
  Tracer(const Context& context, const fabric::Bootstrap& bootstrap,
         std::shared_ptr<device::Backend> backend)
      : context_(context),
        backend_(std::move(backend)),
        group_(std::make_shared<observe::Group>(observe::Group{
            concat(std::hex, bootstrap.id), context.shape.rank, bootstrap.hosts.members(),
            to_string(backend_->device()), context.options.num_experts,
            bootstrap.data_kind == fabric::Window::Kind::host, bootstrap.sealed})) {}

  void join() const {
    if (observe::on()) observe::post({observe::Joined{group_}});
  }

  void leave() const {
    if (!observe::on()) return;
    observe::Left left{group_};
    try {
      context_.fabric.check("close");
    } catch (const PeerLost& lost) {
      left.cause = lost.what();
    }
    observe::post({std::move(left)});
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
    trace->finish.end = observe::now(*backend_, stream);
    // A static group's kernels wait for the rows in the finish.
    if (trace->received.empty()) trace->arrived = trace->start.end;
    observe::post({std::move(*trace), backend_});
  }

 private:
  const Context& context_;
  std::shared_ptr<device::Backend> backend_;
  std::shared_ptr<const observe::Group> group_;
  std::int64_t calls_ = 0;
};

}  // namespace tokenferry::ep
