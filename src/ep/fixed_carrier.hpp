#pragma once

#include <array>

#include "ep/carrier.hpp"
#include "ep/context.hpp"

namespace tokenferry::ep {

/// The carrier of a group with fixed shapes. No host learns a size, so every buffer is made at once
/// for the worst case, and kernels move the rows.
///
/// A rank has one window for the way out and one for the way back. It fills one once all ranks have
/// read its last contents, and reads the others' once they are filled.
class FixedCarrier final : public Carrier {
 public:
  explicit FixedCarrier(const Context& context);

  /// The sizes of every dispatch.
  static Census census(const Context& context);

  [[nodiscard]] bool displaces(const Operation& operation, const Operation& open) const override {
    return operation.outward() == open.outward();
  }
  [[nodiscard]] int parts(std::int64_t /*tokens*/) const override { return 1; }
  Outbox open(Operation& operation, Stream stream) override;
  void depart(Operation& operation, Stream stream) override;
  bool settled(const Operation& /*operation*/) override { return false; }
  void arrive(Operation& operation, Stream stream) override;
  const Peer* steer(Operation& operation, Stream stream) override;
  void release(Operation& operation, Stream stream) override;
  void check() override;
  void add_stats(ExpertGroupStats& stats) override { stats.buffer_bytes += bytes_; }
  std::vector<std::int64_t> expert_counts(bool reset) override;
  void break_off() override {}
  void close() override { context_.backend().finish_all(); }

 private:
  /// What lives on the device besides the windows.
  struct State {
    std::array<Peer*, 2> peers;  // For each way. Replies have one place only for one stride.
    fabric::FlagPage** pages;
    std::uint32_t* epochs;
    std::int32_t* present;
    std::int32_t* totals;
    std::int32_t* broken;
    std::int64_t bytes;
  };

  [[nodiscard]] State state_in(std::byte* block) const;
  void write_state();
  void await(const Operation& operation, int flags, Stream stream);
  void raise(const Operation& operation, int flags, Stream stream);
  [[nodiscard]] Faults& faults() const { return *reinterpret_cast<Faults*>(faults_.get()); }

  const Context& context_;
  std::int64_t stride_;    // The widest row that can be sent.
  std::int64_t slots_at_;  // In the outward window, after the counts.
  std::int64_t rows_at_;
  std::array<fabric::Windows, 2> windows_;
  device::Memory work_memory_;
  device::Memory state_memory_;
  device::Memory faults_;
  Work work_{};
  State state_{};
  std::int64_t bytes_ = 0;
};

}  // namespace tokenferry::ep
