#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "core/worker.hpp"
#include "ep/network_stage.hpp"
#include "ep/steps.hpp"
#include "fabric/local/local_exchange.hpp"

namespace tokenferry::ep {

/// The exchange of a group with dynamic shapes. The hosts all-gather their counts, so buffers and
/// results have just the size that a call needs. Between an operation's start and finish, a worker
/// gathers the headers and queues the copies.
class DynamicExchange final : public Exchange {
 public:
  /// `network` is null on one host.
  DynamicExchange(const Context& context, std::unique_ptr<NetworkStage> network);

  /// The longest header.
  static std::int64_t header_bytes(const Shape& shape);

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

  void check_ids(const Operation& operation, const CallState& state) const;
  // On the worker.
  void run(Operation& operation, CallState& state);
  void negotiate(Operation& operation, CallState& state);
  void gather_headers(const Operation& operation, CallState& state);
  void read_headers(Operation& operation, CallState& state);
  template <class Move>
  void time_network(const Operation& operation, const Move& move);
  void trace_arrival(const Operation& operation, CallState& state);
  void find_sources(const Operation& operation, CallState& state);
  void find_replies(const Operation& operation, CallState& state);

  const Context& context_;
  fabric::LocalExchange local_;
  std::unique_ptr<NetworkStage> network_;
  std::deque<CallState> states_;
  device::Memory peers_;
  std::int64_t last_task_ = 0;
  std::int64_t replies_sent_ = 0;
  std::int64_t replies_received_ = 0;
  std::int64_t copied_calls_ = 0;
  std::mutex counts_mutex_;
  std::vector<std::int64_t> counts_;
  // The worker's.
  std::int64_t batches_ = 0;
  observe::Time agreed_;  // Of the last headers.
  std::chrono::nanoseconds waited_{};
  std::vector<std::byte> gathered_;
  std::vector<const Header*> headers_;
  Worker worker_;  // Last, so that it stops first.
};

}  // namespace tokenferry::ep
