#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "core/deadline.hpp"
#include "fabric/local/process_watch.hpp"
#include "fabric/local/window.hpp"

namespace tokenferry::fabric {

struct WaitPolicy {
  Seconds timeout;
  std::function<void()> interrupt;  ///< Called every few milliseconds of a long wait.
};

/// An all-gather of small messages through shared memory, which notices ranks that are gone.
///
/// A rank posts round n + 1 only once it has read every message of round n, and nobody posts n + 2
/// before all have posted n + 1. So two messages a box are enough, and no read needs an answer.
class Mailboxes {
 public:
  static std::int64_t box_bytes(std::int64_t message_bytes);

  /// `boxes` has a zeroed window of `box_bytes` for each rank of this host, and null for others.
  Mailboxes(std::vector<std::shared_ptr<Window>> boxes, int rank, std::int64_t message_bytes,
            WaitPolicy wait_policy);

  /// The ranks of this host.
  [[nodiscard]] const std::vector<int>& members() const { return members_; }
  [[nodiscard]] const WaitPolicy& wait_policy() const { return wait_policy_; }

  /// Posts `mine`, and copies each member's message into `all` at its rank. Empty is a barrier.
  void exchange(const char* operation, std::span<const std::byte> mine, std::span<std::byte> all,
                const std::function<void()>& on_delay = {});

  /// Says that this rank will post nothing more. `blamed` is the rank whose loss made it go, so
  /// that others name the cause and not the messenger; -1 if there is none.
  void leave(int blamed);
  /// Says that this rank has left, and maps no peer's data.
  void let_go();

  /// Whether `rank` has left or ended.
  [[nodiscard]] bool gone(int rank) const;
  [[nodiscard]] bool all_let_go() const;
  /// The error for waiting in vain for the `late` ranks: of those that are gone, if there are any.
  [[nodiscard]] PeerLost loss(const char* operation, const std::vector<int>& late) const;
  /// For a rank that is gone: the third rank whose loss made it go, or else itself.
  [[nodiscard]] int cause_of_leaving(int rank) const;

 private:
  struct Box;

  [[nodiscard]] Box& box(int rank) const;
  [[nodiscard]] bool is_own_process() const;
  [[nodiscard]] std::byte* message(int rank) const;
  [[nodiscard]] bool posted(int rank) const;
  void await(const char* operation, int rank, const Deadline& deadline,
             const std::function<void()>& on_delay) const;
  void throw_if_lost(const char* operation, const Deadline& deadline) const;

  std::vector<std::shared_ptr<Window>> boxes_;
  std::vector<int> members_;
  std::map<int, ProcessWatch> processes_;
  int rank_;
  std::int64_t message_bytes_;
  WaitPolicy wait_policy_;
  std::uint32_t round_ = 0;
};

}  // namespace tokenferry::fabric
