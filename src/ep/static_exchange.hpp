#pragma once

#include <array>

#include "ep/context.hpp"
#include "ep/exchange.hpp"
#include "ep/static_proxy.hpp"

namespace tokenferry::ep {

/// The exchange of a group with fixed shapes. No host learns a size, so every buffer is made at
/// once for the worst case, and kernels move the rows and the signals (`signals.hpp`).
///
/// A rank has one window. Peers write their flags and their replies into it, and their counts,
/// slots and rows too if it is in device memory. In host memory a rank writes those once, into its
/// own window, since a copy for each peer would cross its link each time.
///
/// Between hosts the kernels are the same, and a `StaticProxy` plays each rank of another host.
class StaticExchange final : public Exchange {
 public:
  /// `network` is null on one host.
  StaticExchange(const Context& context, std::unique_ptr<fabric::Network> network);

  /// The sizes of every dispatch.
  static DispatchLayout layout(const Context& context);

  [[nodiscard]] bool displaces(const Operation& operation, const Operation& open) const override {
    return operation.to_experts() == open.to_experts();
  }
  Outbox prepare(Operation& operation, Stream stream) override;
  void post(Operation& operation, Stream stream) override;
  void wait(Operation& operation, Stream stream) override;
  const Peer* locate_rows(Operation& operation, Stream stream) override;
  void release(Operation& operation, Stream stream) override;
  void check() override;
  void add_stats(ExpertGroupStats& stats) override;
  std::vector<std::int64_t> expert_counts(bool reset) override;
  void abort() override;
  void close() override;

 private:
  /// What lives on the device besides the window.
  struct State {
    std::array<Peer*, 2> peers;  // For each way. Replies have one place only for one stride.
    Link* links;
    Progress* progress;
    std::int32_t* totals;
    Term* weighted_terms;  // They follow the `bytes`, and need no first value.
    std::int64_t bytes;
  };

  [[nodiscard]] State state_in(std::byte* block) const;
  /// Where `from` writes for `to`.
  [[nodiscard]] Link link(int from, int to) const;
  void share_windows();
  void write_state();
  /// Waits on the host, unless the kernels wait for peers themselves.
  void await(const Operation& operation, bool (Signals::*done)(int) const);
  [[nodiscard]] Faults& faults() const { return *reinterpret_cast<Faults*>(faults_.get()); }

  const Context& context_;
  bool one_copy_;
  std::int64_t stride_;  // The widest row that can be sent.
  // A section holds one rank's counts, slots and rows.
  std::int64_t slots_at_;
  std::int64_t rows_at_;
  std::int64_t section_bytes_;
  // A window holds the flags, the sections and the replies.
  std::int64_t sections_at_;
  std::int64_t replies_at_;
  fabric::Windows windows_;
  fabric::Windows
      flag_windows_;  // The same, unless a proxy must write flags and cannot reach those.
  device::Memory work_memory_;
  device::Memory state_memory_;
  device::Memory faults_;
  Work work_{};
  State state_{};
  std::int64_t bytes_ = 0;
  std::unique_ptr<StaticProxy> proxy_;  // Last, so that it stops first.
};

}  // namespace tokenferry::ep
