#pragma once

#include <deque>

#include "core/worker.hpp"
#include "ep/agreement.hpp"
#include "ep/launches.hpp"
#include "ep/network_stage.hpp"
#include "fabric/local/local_exchange.hpp"

namespace tokenferry::ep {

/// The exchange of a group with dynamic shapes. The hosts all-gather their counts, so buffers and
/// results have just the size that a call needs. Between an operation's start and finish, a worker
/// gathers the headers and queues the copies.
class DynamicExchange final : public Exchange {
 public:
  /// `network` is null on one host.
  DynamicExchange(const Context& context, const Launches& launches,
                  std::unique_ptr<fabric::Network> network);

  [[nodiscard]] bool displaces(const Operation& /*operation*/,
                               const Operation& /*open*/) const override {
    return false;
  }
  [[nodiscard]] int parts(std::int64_t tokens) const override;
  Outbox prepare(Operation& operation, Stream stream) override;
  void post(Operation& operation, Stream stream) override;
  bool ready(const Operation& operation) override;
  void wait(Operation& operation, Stream stream) override;
  const Peer* locate_rows(Operation& operation, Stream stream) override;
  void release(Operation& operation, Stream stream) override;
  void check() override { context_.fabric.check("check"); }
  void add_stats(ExpertGroupStats& stats) override;
  std::vector<std::int64_t> expert_counts(bool reset) override;
  std::vector<Flight> flights() override {
    return stage_ ? stage_->flights() : std::vector<Flight>{};
  }
  void abort() override;
  void close() override;

 private:
  /// The state of the call that uses a buffer slot.
  struct CallState : CallBuffers {
    device::Scratch work;
    device::Memory report;  // Pinned: the first bad id, then this rank's header and its counts.
    device::Event routed;
    std::int64_t task = 0;

    [[nodiscard]] BadId* first_bad() const { return reinterpret_cast<BadId*>(report.get()); }
    [[nodiscard]] Header* header() const { return reinterpret_cast<Header*>(first_bad() + 1); }
  };

  // On the worker.
  void run(Operation& operation, CallState& state);
  void run_middle_stage(Operation& operation, CallState& state);
  void gather_headers(const Operation& operation, CallState& state);
  void trace_arrival(const Operation& operation, CallState& state);
  void find_sources(const Operation& operation, CallState& state);
  void find_neighbours_replies(const Operation& operation, CallState& state);
  void find_replies(const Operation& operation, CallState& state);

  const Context& context_;
  fabric::LocalExchange local_;
  std::unique_ptr<NetworkStage> stage_;
  std::deque<CallState> states_;
  device::Memory peers_;
  Agreement agreement_;
  std::int64_t last_task_ = 0;
  bool submitting_ = false;  // Whether the caller's thread may be inside a task.
  std::int64_t copied_calls_ = 0;
  Worker worker_;  // Last, so that it stops first.
};

}  // namespace tokenferry::ep
