#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "device/backend.hpp"
#include "ep/operation.hpp"
#include "tokenferry/expert_group.hpp"

namespace tokenferry::ep {

/// Where the start of an operation writes what others will read.
struct Outbox {
  std::byte* rows = nullptr;
  Slot* slots = nullptr;
  std::int32_t* counts = nullptr;
  BadId* first_bad = nullptr;
  const device::Event* routed = nullptr;  ///< To be recorded once the counts and slots are there.
  Term* weighted_terms = nullptr;         ///< For `LateWeights::out`.
  // As in `SumArgs`.
  const std::int32_t* live = nullptr;
  std::int32_t run = 0;
};

/// When a call's rows began and ended to cross the network, in seconds of the steady clock.
using Flight = std::pair<double, double>;

/// Brings one rank's outbox to the kernels of the others. The engine calls it from one thread at a
/// time, and each stream that it passes follows all that it passed before.
class Exchange {
 public:
  virtual ~Exchange() = default;

  /// Whether `operation` needs the buffers of one that is `open`, which must then finish first.
  [[nodiscard]] virtual bool displaces(const Operation& operation, const Operation& open) const = 0;
  /// Into how many parts an `apply` of so many tokens is best split.
  [[nodiscard]] virtual int parts(std::int64_t /*tokens*/) const { return 1; }

  // A call's start. Kernels fill the outbox between these two. If either throws, nothing changed.
  /// For a dispatch it also chooses the outbox's order, and sets `work`.
  virtual Outbox prepare(Operation& operation, Stream stream) = 0;
  virtual void post(Operation& /*operation*/, Stream /*stream*/) {}

  /// Whether `wait` would return without waiting for another rank's host.
  virtual bool ready(const Operation& /*operation*/) { return false; }

  // A call's finish. Kernels read the peers' rows between `locate_rows` and `release`.
  /// Throws if the group has ended. Sets `failure` if all ranks refuse the operation, and otherwise
  /// a dispatch's layout.
  virtual void wait(Operation& operation, Stream stream) = 0;
  /// Returns where the other ranks' rows are. For a dispatch, it fills the routing's tables.
  virtual const Peer* locate_rows(Operation& operation, Stream stream) = 0;
  virtual void release(Operation& operation, Stream stream) = 0;

  /// Called once the device has done the engine's work. Throws what only a kernel could see.
  virtual void check() = 0;
  virtual void add_stats(ExpertGroupStats& stats) = 0;
  /// The slots that all ranks have sent to each expert.
  virtual std::vector<std::int64_t> expert_counts(bool reset) = 0;
  /// Of the latest calls with dynamic shapes between hosts, the oldest first.
  virtual std::vector<Flight> flights() { return {}; }
  /// Tells the ranks of other hosts that the group has ended. The fabric tells those of this one.
  virtual void abort() {}
  /// Gives up what is open, and waits until the device has left the exchange's buffers.
  virtual void close() = 0;
};

}  // namespace tokenferry::ep
