#pragma once

#include <chrono>
#include <mutex>
#include <span>
#include <vector>

#include "ep/operation.hpp"
#include "tokenferry/expert_group.hpp"

namespace tokenferry::ep {

/// How the ranks of a group with dynamic shapes agree on a call before its rows move, on either
/// back end: they all-gather their headers, check that all made the same call, and derive one
/// layout from the counts. The caller supplies the all-gather.
///
/// One thread at a time may use the protocol's steps. Any thread may use the rest beside it.
class Agreement {
 public:
  /// Headers that come `over_network` all have one size, and are validated before use.
  Agreement(const ExpertGroupOptions& options, const Shape& shape, const plan::Hosts& hosts,
            bool over_network)
      : options_(options),
        hosts_(hosts),
        over_network_(over_network),
        longest_(header_bytes(shape)) {}

  /// The size of the longest header.
  static std::int64_t header_bytes(const Shape& shape);
  /// Throws InvalidArgument if routing this rank's tokens found an id that names no expert.
  void check_ids(const Operation& operation, const Header& own, const BadId& first_bad) const;

  /// The first step. Fills in `own`, which has room for `header_bytes` and already holds a
  /// dispatch's counts, and calls `all_gather(mine, all)`.
  template <class AllGather>
  void gather(const Operation& operation, Header& own, const AllGather& all_gather) {
    const auto mine = write_header(operation, own);
    // Timed with or without an observer, since another rank may have one.
    const auto posted = observe::Clock::now();
    all_gather(mine, std::span(gathered_));
    record_wait(operation, posted);
  }
  /// The second step. For a dispatch it sets the routing's layout, and makes the `Tables`. It
  /// throws InvalidArgument on all ranks or on none; anything else must end the group.
  void check(Operation& operation, const BadId& first_bad, std::vector<std::byte>& tables);
  /// What the last `gather` brought, by rank.
  [[nodiscard]] Headers headers() const { return headers_; }
  [[nodiscard]] std::span<const std::byte> bytes() const { return gathered_; }

  /// Adds one combine to the statistics.
  void count_replies(const DispatchLayout& layout);
  void add_stats(ExpertGroupStats& stats);
  /// The slots that all ranks have sent to each expert.
  std::vector<std::int64_t> expert_counts(bool reset);

 private:
  std::span<const std::byte> write_header(const Operation& operation, Header& own);
  void record_wait(const Operation& operation, observe::Time posted);
  void count_slots(const Routing& routing, observe::ExpertCall* trace);

  const ExpertGroupOptions& options_;
  const plan::Hosts& hosts_;
  bool over_network_;
  std::int64_t longest_;
  std::int64_t batches_ = 0;
  std::chrono::nanoseconds waited_{};  // For the headers of the last call.
  std::vector<std::byte> gathered_;
  std::vector<const Header*> headers_ = std::vector<const Header*>(hosts_.ranks());

  std::mutex mutex_;  // Guards what follows.
  std::vector<std::int64_t> counts_ = std::vector<std::int64_t>(options_.num_experts);
  std::int64_t replies_sent_ = 0;
  std::int64_t replies_received_ = 0;
};

}  // namespace tokenferry::ep
