#include "fabric/mailboxes.hpp"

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
};

std::int64_t Mailboxes::box_bytes(std::int64_t note_bytes) {
  return kLine + (2 * round_up(note_bytes, kLine));
}

Mailboxes::Mailboxes(std::vector<std::shared_ptr<Window>> boxes, int rank, std::int64_t note_bytes,
                     Patience patience)
    : boxes_(std::move(boxes)),
      rank_(rank),
      note_bytes_(note_bytes),
      patience_(std::move(patience)) {
  for (const auto& window : boxes_) processes_.emplace_back(window->handle().process);
}

Mailboxes::Box& Mailboxes::box(int rank) const {
  static_assert(sizeof(Box) == kLine);
  return *reinterpret_cast<Box*>(boxes_[rank]->data());
}

std::byte* Mailboxes::note(int rank) const {
  return boxes_[rank]->data() + kLine + ((round_ % 2) * round_up(note_bytes_, kLine));
}

bool Mailboxes::posted(int rank) const {
  // A peer is one round behind, level, or one ahead. Pairs with the store in `exchange`.
  return box(rank).round.load(std::memory_order_acquire) != round_ - 1;
}

bool Mailboxes::gone(int rank) const { return box(rank).left || processes_[rank].ended(); }

bool Mailboxes::all_gone() const {
  for (int rank = 0; std::cmp_less(rank, boxes_.size()); ++rank) {
    if (!gone(rank)) return false;
  }
  return true;
}

int Mailboxes::cause_of_leaving(int rank) const {
  const int blamed = box(rank).left ? box(rank).blamed.load() : -1;
  return blamed >= 0 && blamed != rank_ ? blamed : rank;
}

void Mailboxes::exchange(const char* operation, std::span<const std::byte> mine,
                         std::span<std::byte> all) {
  ++round_;
  std::ranges::copy(mine, note(rank_));
  // Sequentially consistent, as is the count in `await`: either this sees the sleeper, or the
  // sleeper's futex call sees the new round.
  Box& own = box(rank_);
  own.round = round_;
  if (own.sleepers != 0) syscall(SYS_futex, &own.round, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);

  const Deadline deadline(patience_.timeout);
  for (int rank = 0; std::cmp_less(rank, boxes_.size()); ++rank) {
    await(operation, rank, deadline);
    std::copy_n(note(rank), mine.size(), all.subspan(rank * mine.size()).begin());
  }
}

void Mailboxes::await(const char* operation, int rank, const Deadline& deadline) const {
  Box& other = box(rank);
  while (!posted(rank)) {
    if (deadline.waited() < kYieldFor) {
      std::this_thread::yield();  // Not a bare spin: the peer may need this very core.
      continue;
    }
    ++other.sleepers;
    syscall(SYS_futex, &other.round, FUTEX_WAIT, round_ - 1, &kSleep, nullptr, 0);
    --other.sleepers;
    if (posted(rank)) return;
    throw_if_lost(operation, deadline);
    if (patience_.interrupt) patience_.interrupt();
  }
}

void Mailboxes::throw_if_lost(const char* operation, const Deadline& deadline) const {
  std::set<int> lost;
  std::set<int> late;
  std::string why;
  for (int rank = 0; std::cmp_less(rank, boxes_.size()); ++rank) {
    // In this order: a rank may post its last note and go at once, which is no loss.
    const bool is_gone = gone(rank);
    if (posted(rank)) continue;
    late.insert(rank);
    if (!is_gone) continue;
    why += concat(why.empty() ? "" : "; ", "rank ", rank);
    const int cause = cause_of_leaving(rank);
    lost.insert(cause);
    if (!box(rank).left) {
      why += " has exited";
    } else if (cause != rank) {
      why += concat(" left on losing rank ", cause);
    } else {
      why += box(rank).blamed == rank_ ? " gave up waiting for this rank" : " left the group";
    }
  }
  if (lost.empty() && !late.empty() && deadline.passed()) {
    lost = late;
    for (const int rank : late) why += concat(why.empty() ? "" : ", ", "rank ", rank);
    why += concat(" did not arrive within ", patience_.timeout.count(), " s");
  }
  if (!lost.empty()) throw PeerLost(concat(operation, ": ", why), {lost.begin(), lost.end()});
}

void Mailboxes::leave(int blamed) {
  Box& own = box(rank_);
  // A forked child shares the box, but is not the rank.
  if (own.left || boxes_[rank_]->handle().process != getpid()) return;
  own.blamed = blamed;
  own.left = true;
}

}  // namespace tokenferry::fabric
