#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "core/worker.hpp"
#include "ep/crossing.hpp"
#include "ep/steps.hpp"
#include "fabric/harbour.hpp"

namespace tokenferry::ep {

/// The carrier of a group whose hosts trade their counts, so that buffers and results have just the
/// size that a call needs. Between an operation's start and finish, a worker trades the notes and
/// queues the copies.
class TradedCarrier final : public Carrier {
 public:
  /// `crossing` is null on one host.
  TradedCarrier(const Context& context, std::unique_ptr<Crossing> crossing);

  /// The longest note.
  static std::int64_t note_bytes(const Shape& shape);

  [[nodiscard]] bool displaces(const Operation& /*operation*/,
                               const Operation& /*open*/) const override {
    return false;
  }
  [[nodiscard]] int parts(std::int64_t tokens) const override;
  Outbox open(Operation& operation, Stream stream) override;
  void depart(Operation& operation, Stream stream) override;
  bool settled(const Operation& operation) override;
  void arrive(Operation& operation, Stream stream) override;
  const Peer* steer(Operation& operation, Stream stream) override;
  void release(Operation& operation, Stream stream) override;
  void check() override { context_.fabric.check("check"); }
  void add_stats(ExpertGroupStats& stats) override;
  std::vector<std::int64_t> expert_counts(bool reset) override;
  void break_off() override;
  void close() override;

 private:
  /// What goes with a berth.
  struct Place : Passage {
    device::Scratch work;
    device::Memory report;  // Pinned: the first bad id, then this rank's note and its counts.
    device::Event routed;
    std::int64_t task = 0;

    [[nodiscard]] BadId* first_bad() const { return reinterpret_cast<BadId*>(report.get()); }
    [[nodiscard]] Note* note() const { return reinterpret_cast<Note*>(first_bad() + 1); }
  };

  void check_ids(const Operation& operation, const Place& place) const;
  // On the worker.
  void run(Operation& operation, Place& place);
  void trade(Operation& operation, Place& place);
  void post(const Operation& operation, Place& place);
  void read_notes(Operation& operation, Place& place);
  template <class Move>
  void cross(const Operation& operation, const Move& move);
  void account_for(const Operation& operation, Place& place);
  void find_sources(const Operation& operation, Place& place);
  void find_replies(const Operation& operation, Place& place);

  const Context& context_;
  fabric::Harbour harbour_;
  std::unique_ptr<Crossing> crossing_;
  std::deque<Place> places_;
  device::Memory peers_;
  std::int64_t last_task_ = 0;
  std::int64_t replies_sent_ = 0;
  std::int64_t replies_received_ = 0;
  std::int64_t copied_calls_ = 0;
  std::mutex counts_mutex_;
  std::vector<std::int64_t> counts_;
  // The worker's.
  std::int64_t batches_ = 0;
  observe::Time traded_;  // Of the last notes.
  std::chrono::nanoseconds waited_{};
  std::vector<std::byte> mail_;
  std::vector<const Note*> notes_;
  Worker worker_;  // Last, so that it stops first.
};

}  // namespace tokenferry::ep
