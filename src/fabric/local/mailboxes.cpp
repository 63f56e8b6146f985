#include "fabric/local/mailboxes.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <ctime>
#include <set>
#include <thread>
#include <utility>

#include "core/check.hpp"
#include "core/host_device.hpp"

namespace tokenferry::fabric {
namespace {

using namespace std::chrono_literals;

constexpr std::int64_t kLine = 64;
// Waking a sleeper takes tens of microseconds, which matters only to waits shorter than this.
constexpr auto kYieldFor = 2ms;
constexpr timespec kSleep{0, 20'000'000};

}  // namespace

struct alignas(kLine) Mailboxes::Box {
  std::atomic<std::uint32_t> round;  // The last one posted. Also the futex.
  std::atomic<std::uint32_t> sleepers;
  std::atomic<std::int32_t> blamed;
  std::atomic<bool> left;
  std::atomic<bool> let_go;
};

std::int64_t Mailboxes::box_bytes(std::int64_t message_bytes) {
  return kLine + (2 * round_up(message_bytes, kLine));
}

Mailboxes::Mailboxes(std::vector<std::shared_ptr<Window>> boxes, int rank,
                     std::int64_t message_bytes, WaitPolicy wait_policy)
    : boxes_(std::move(boxes)),
      rank_(rank),
      message_bytes_(message_bytes),
      wait_policy_(std::move(wait_policy)) {
  for (int other = 0; std::cmp_less(other, boxes_.size()); ++other) {
    if (!boxes_[other]) continue;
    members_.push_back(other);
    processes_.emplace(other, boxes_[other]->handle().process);
  }
}

Mailboxes::Box& Mailboxes::box(int rank) const {
  static_assert(sizeof(Box) == kLine);
  return *reinterpret_cast<Box*>(boxes_[rank]->data());
}

std::byte* Mailboxes::message(int rank) const {
  return boxes_[rank]->data() + kLine + ((round_ % 2) * round_up(message_bytes_, kLine));
}

bool Mailboxes::posted(int rank) const {
  // A peer is one round behind, level, or one ahead. Pairs with the store in `exchange`.
  return box(rank).round.load(std::memory_order_acquire) != round_ - 1;
}

bool Mailboxes::gone(int rank) const {
  return boxes_[rank] && (box(rank).left || processes_.at(rank).ended());
}

bool Mailboxes::all_let_go() const {
  return std::ranges::all_of(
      members_, [&](int rank) { return box(rank).let_go || processes_.at(rank).ended(); });
}

int Mailboxes::cause_of_leaving(int rank) const {
  const int blamed = box(rank).left ? box(rank).blamed.load() : -1;
  return blamed >= 0 && blamed != rank_ ? blamed : rank;
}

void Mailboxes::exchange(const char* operation, std::span<const std::byte> mine,
                         std::span<std::byte> all, const std::function<void()>& on_delay) {
  ++round_;
  std::ranges::copy(mine, message(rank_));
  // Sequentially consistent, as is the count in `await`: either this sees the sleeper, or the
  // sleeper's futex call sees the new round.
  Box& own = box(rank_);
  own.round = round_;
  if (own.sleepers != 0) syscall(SYS_futex, &own.round, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);

  const Deadline deadline(wait_policy_.timeout);
  for (const int rank : members_) {
    await(operation, rank, deadline, on_delay);
    std::copy_n(message(rank), mine.size(), all.subspan(rank * mine.size()).begin());
  }
}

void Mailboxes::await(const char* operation, int rank, const Deadline& deadline,
                      const std::function<void()>& on_delay) const {
  Box& other = box(rank);
  while (!posted(rank)) {
    if (deadline.waited() < kYieldFor) {
      std::this_thread::yield();  // Not a bare spin: the peer may need this very core.
      continue;
    }
    if (on_delay) on_delay();
    ++other.sleepers;
    syscall(SYS_futex, &other.round, FUTEX_WAIT, round_ - 1, &kSleep, nullptr, 0);
    --other.sleepers;
    if (posted(rank)) return;
    throw_if_lost(operation, deadline);
    wait_policy_.interrupt();
  }
}

void Mailboxes::throw_if_lost(const char* operation, const Deadline& deadline) const {
  std::vector<int> late;
  bool any_gone = false;
  for (const int rank : members_) {
    // In this order: a rank may post its last message and go at once, which is no loss.
    const bool is_gone = gone(rank);
    if (posted(rank)) continue;
    late.push_back(rank);
    any_gone = any_gone || is_gone;
  }
  if (any_gone || (!late.empty() && deadline.passed())) throw loss(operation, late);
}

PeerLost Mailboxes::loss(const char* operation, const std::vector<int>& late) const {
  std::set<int> lost;
  std::string why;
  for (const int rank : late) {
    if (!gone(rank)) continue;
    why += concat(why.empty() ? "" : "; ", "rank ", rank);
    const int cause = cause_of_leaving(rank);
    lost.insert(cause);
    if (!box(rank).left) {
      why += " has exited";
    } else if (cause != rank) {
      why += concat(" left on losing rank ", cause);
    } else if (box(rank).blamed == rank) {
      why += " failed in mid-call";
    } else {
      why += box(rank).blamed == rank_ ? " gave up waiting for this rank" : " left the group";
    }
  }
  if (lost.empty()) {
    lost.insert(late.begin(), late.end());
    for (const int rank : late) why += concat(why.empty() ? "" : ", ", "rank ", rank);
    why += concat(" did not arrive within ", wait_policy_.timeout.count(), " s");
  }
  return {concat(operation, ": ", why), {lost.begin(), lost.end()}};
}

// A forked child shares the box, but is not the rank.
bool Mailboxes::is_own_process() const { return boxes_[rank_]->handle().process == getpid(); }

void Mailboxes::leave(int blamed) {
  Box& own = box(rank_);
  if (own.left || !is_own_process()) return;
  own.blamed = blamed;
  own.left = true;
}

void Mailboxes::let_go() {
  leave(-1);
  if (is_own_process()) box(rank_).let_go = true;
}

}  // namespace tokenferry::fabric
