#include "kv/cache/eviction.hpp"

#include <algorithm>
#include <utility>

#include "kv/cache/key_table.hpp"
#include "kv/cache/radix_sort.hpp"

namespace tokenferry::kv {
namespace {

/// The hits that may be lost against LRU, for each chunk looked up.
constexpr double kAllowance = 0.009;
/// The account holds this many hits for each chunk held, so that old gains excuse no long loss.
constexpr double kMostSaved = 2;
constexpr std::int64_t kEpochsToFill = 8;
constexpr std::int64_t kShortestEpoch = 16;  // In chunks. Bounds the work of revising estimates.
constexpr std::int64_t kGracesToFill = 64;
constexpr std::int64_t kMostHistory = 1 << 19;
constexpr int kLookupBits = 8;
constexpr int kMostLookups = (1 << kLookupBits) - 1;

// A chunk's kind is its level, and how many chunks of its last prompt were new. A chunk seen once
// opens a conversation or continues one, and the other levels count lookups.
constexpr int kOpening = 0;
constexpr int kContinuing = 1;
constexpr std::array<std::int64_t, 5> kLookupSteps{2, 3, 4, 6, 12};
constexpr std::array<std::int64_t, 3> kNewChunkSteps{4, 16, 64};
static_assert((kContinuing + 1 + kLookupSteps.size()) * (kNewChunkSteps.size() + 1) ==
              Reuse::kKinds);

int steps_reached(std::span<const std::int64_t> steps, std::int64_t value) {
  return static_cast<int>(std::ranges::upper_bound(steps, value) - steps.begin());
}

int level_of(int lookups) { return kContinuing + steps_reached(kLookupSteps, lookups); }

std::uint8_t kind_of(int level, std::int64_t new_chunks) {
  return (level * (kNewChunkSteps.size() + 1)) + steps_reached(kNewChunkSteps, new_chunks);
}

}  // namespace

Eviction::Eviction(std::int64_t capacity)
    : epoch_{capacity / kEpochsToFill, kShortestEpoch}, grace_{capacity / kGracesToFill, 1} {}

void Eviction::look_up(std::span<Entry* const> held, std::span<const record::Digest> lacking) {
  const auto missed = find_ghosts(lacking);
  const auto lead = std::ranges::count(held, State::overdue, &Entry::state_) - missed;
  account_ +=
      (kAllowance * static_cast<double>(held.size() + lacking.size())) + static_cast<double>(lead);
  account_ = std::min(account_, kMostSaved * static_cast<double>(held_));

  if (!found_.empty() && found_.back()->state_ == State::announced) {
    // A scheduler asks again and again about a prompt that is waiting for its turn.
    if (reuse_.now() - found_.back()->epoch_ <= 1) return;
    found_.back()->state_ = State::gone;
  }
  learn(held, lacking.subspan(found_.size()));
}

/// Fills `found_`, and returns how many of those LRU would hold. They leave `lru_`, since the room
/// that their save takes is room that LRU does not have to make.
std::int64_t Eviction::find_ghosts(std::span<const record::Digest> lacking) {
  age_lru(0);
  found_.clear();
  std::int64_t missed = 0;
  for (const record::Digest& key : lacking) {
    const auto found = ghosts_.find(name_of(key));
    if (found == ghosts_.end()) break;
    Entry& ghost = found->second;
    move_ghost(ghost, ghost.state_ == State::early ? State::missed : ghost.state_);
    if (ghost.state_ == State::missed) ++missed;
    found_.push_back(&ghost);
  }
  return missed;
}

void Eviction::learn(std::span<Entry* const> held, std::span<const record::Digest> unknown) {
  const Entry* last = nullptr;
  const auto count = [&](Entry& entry) {
    reuse_.came_back(cohort(entry));
    entry.lookups_ = std::min(entry.lookups_ + 1, kMostLookups);
    entry.kind_ = kind_of(level_of(entry.lookups_), std::ssize(unknown));
    entry.epoch_ = reuse_.now();
    reuse_.join(cohort(entry));
    last = &entry;
  };
  for (Entry* entry : held) {
    unmark_end(*entry);
    count(*entry);
    mark_end(*entry);
  }
  for (Entry* ghost : found_) count(*ghost);
  if (last != nullptr) reuse_.count_prompt();
  if (unknown.empty()) return;

  // A conversation goes on from a chunk that few have seen, and opens after one that many have.
  const int level = last != nullptr && last->lookups_ <= 3 ? kContinuing : kOpening;
  Entry& first = ghosts_[name_of(unknown.front())];
  first.name_ = name_of(unknown.front());
  first.state_ = State::announced;
  first.kind_ = kind_of(level, std::ssize(unknown));
  first.lookups_ = 1;
  first.epoch_ = reuse_.now();
  reuse_.join(cohort(first));
  history_.push(first);
  prune_ghosts();
}

void Eviction::lease(Entry& entry) {
  unmark_end(entry);
  if (entry.state_ == State::overdue) --overdue_;
  if (entry.state_ == State::recent) Queue::unlink(entry);
  entry.state_ = State::leased;
}

void Eviction::release(Entry& entry) {
  if (entry.epoch_ != reuse_.now()) {
    reuse_.leave(cohort(entry));
    entry.epoch_ = reuse_.now();
    reuse_.join(cohort(entry));
  }
  entry.stamp_ = ++stamp_;
  entry.state_ = State::recent;
  lru_.push(entry);
  mark_end(entry);
}

void Eviction::add(Entry& entry, Entry* before, std::uint64_t name, std::int64_t bytes) {
  entry.before_ = before;
  entry.name_ = name;
  entry.lookups_ = 1;
  if (const auto found = ghosts_.find(name); found != ghosts_.end()) {
    entry.kind_ = found->second.kind_;
    entry.lookups_ = found->second.lookups_;
    erase_ghost(found->second);
  } else if (before != nullptr) {
    entry.kind_ = before->lookups_ == 1 ? before->kind_ : kind_of(kContinuing, 0);
  }
  if (before != nullptr) ++before->followers_;
  ++held_;
  entry.epoch_ = reuse_.now();
  reuse_.join(cohort(entry));

  if (grace_.ends_with(bytes)) settled_ = std::exchange(settling_, stamp_);
  if (epoch_.ends_with(bytes)) reuse_.advance();
}

bool Eviction::Period::ends_with(std::int64_t bytes) {
  saved_bytes += bytes;
  if (++saved_chunks < least_chunks || saved_bytes < least_bytes) return false;
  saved_bytes = saved_chunks = 0;
  return true;
}

Eviction::Entry* Eviction::evict() {
  age_lru(1);
  Entry* victim = choose();
  if (victim == nullptr) return nullptr;
  if (const auto [at, fresh] = ghosts_.try_emplace(victim->name_, *victim); fresh) {
    Entry& ghost = at->second;
    if (victim->state_ == State::recent) {
      ghost.state_ = State::early;
      Queue::link(ghost, *victim);
      ++early_;
    } else {
      ghost.state_ = State::gone;
      history_.push(ghost);
    }
    reuse_.join(cohort(ghost));
  }
  remove(*victim);
  prune_ghosts();
  return victim;
}

/// The oldest idle chunk is overdue and ends a sequence, so LRU's own choice is always open.
Eviction::Entry* Eviction::choose() const {
  const bool covered = account_ >= static_cast<double>(early_ + 1);
  Entry* best = nullptr;
  std::pair<double, std::uint64_t> least;
  const auto consider = [&](Entry* entry) {
    if (entry->state_ == State::recent && (!covered || entry->stamp_ > settled_)) return;
    const std::pair rank{reuse_.worth(cohort(*entry)), entry->stamp_};
    if (best == nullptr || rank < least) {
      best = entry;
      least = rank;
    }
  };
  for (const auto& ends : ends_) {
    if (ends.empty()) continue;
    consider(ends.begin()->second);
    // Where prompts come back after a pause, as in a loop, the newest has the longest to wait.
    if (const auto fresh = ends.upper_bound(settled_); fresh != ends.begin())
      consider(std::prev(fresh)->second);
  }
  return best;
}

const Eviction::Entry* Eviction::oldest() const {
  const Entry* oldest = nullptr;
  for (const auto& ends : ends_) {
    if (!ends.empty() && (oldest == nullptr || ends.begin()->first < oldest->stamp_))
      oldest = ends.begin()->second;
  }
  return oldest;
}

/// Lets LRU evict until it holds `room` chunks fewer than the index does.
void Eviction::age_lru(std::int64_t room) {
  while (early_ + room > overdue_) {
    Entry* oldest = lru_.oldest();
    if (oldest == nullptr) return;
    if (oldest->state_ == State::early) {
      move_ghost(*oldest, State::gone);
    } else {
      Queue::unlink(*oldest);
      oldest->state_ = State::overdue;
      ++overdue_;
    }
  }
}

void Eviction::remove(Entry& entry) {
  lease(entry);
  reuse_.leave(cohort(entry));
  --held_;
  if (entry.before_ == nullptr) return;
  --entry.before_->followers_;
  mark_end(*entry.before_);
}

std::uint64_t Eviction::standing(const Entry& entry) const {
  return ((entry.state_ == State::leased ? stamp_ + 1 : entry.stamp_) << kLookupBits) |
         entry.lookups_;
}

void Eviction::restore(std::span<const Restored> chunks) {
  for (const Restored& chunk : chunks) {
    Entry& entry = *chunk.entry;
    entry.before_ = chunk.before;
    entry.name_ = chunk.name;
    // No index counts this far, and going on from there could overflow.
    entry.stamp_ = chunk.standing >> 63 == 0 ? chunk.standing >> kLookupBits : 0;
    entry.lookups_ = std::max<std::uint8_t>(chunk.standing & kMostLookups, 1);
    entry.kind_ = kind_of(entry.lookups_ == 1 ? kOpening : level_of(entry.lookups_), 0);
  }
  // A use of a chunk was a use of its prefix. Of equals, the later in the list is the older.
  struct Ranked {
    std::uint64_t stamp;
    Entry* entry;
    std::int64_t bytes;
  };
  std::vector<Ranked> order;
  order.reserve(chunks.size());
  std::int64_t newer_bytes = 0;
  for (auto left = chunks.size(); left > 0; --left) {
    const Restored& chunk = chunks[left - 1];
    order.push_back({chunk.entry->stamp_, chunk.entry, chunk.bytes});
    newer_bytes += chunk.bytes;
    if (chunk.before == nullptr) continue;
    chunk.before->stamp_ = std::max(chunk.before->stamp_, chunk.entry->stamp_);
    ++chunk.before->followers_;
  }
  radix_sort(order, &Ranked::stamp);

  for (std::size_t i = 0; i < order.size(); ++i) {
    const Entry* soon = order[std::min(i + 16, order.size() - 1)].entry;
    __builtin_prefetch(soon);
    __builtin_prefetch(&soon->state_);  // It may lie on the next cache line.
    Entry& entry = *order[i].entry;
    newer_bytes -= order[i].bytes;
    entry.epoch_ = reuse_.now() - (newer_bytes / std::max<std::int64_t>(epoch_.least_bytes, 1));
    reuse_.join(cohort(entry));
    entry.stamp_ = stamp_ = std::max(order[i].stamp, stamp_ + 1);
    entry.state_ = State::recent;
    lru_.push(entry);
    mark_end(entry);
  }
  held_ = std::ssize(chunks);
  settled_ = settling_ = stamp_;
}

void Eviction::mark_end(Entry& entry) {
  if (entry.followers_ == 0 && entry.state_ != State::leased)
    ends_[entry.kind_].emplace_hint(ends_[entry.kind_].end(), entry.stamp_, &entry);
}

void Eviction::unmark_end(const Entry& entry) {
  if (entry.followers_ == 0 && entry.state_ != State::leased)
    ends_[entry.kind_].erase(entry.stamp_);
}

void Eviction::move_ghost(Entry& ghost, State state) {
  if (ghost.state_ == State::early) --early_;
  Queue::unlink(ghost);
  ghost.state_ = state;
  history_.push(ghost);
}

void Eviction::erase_ghost(Entry& ghost) {
  if (ghost.state_ == State::early) --early_;
  reuse_.leave(cohort(ghost));
  Queue::unlink(ghost);
  ghosts_.erase(std::uint64_t{ghost.name_});
}

/// Keeps about as many as are saved while `Reuse` watches one.
void Eviction::prune_ghosts() {
  const auto most =
      std::min(kMostHistory, ((held_ / kEpochsToFill) + kShortestEpoch) * Reuse::kAges);
  while (ghosts() - early_ > most) erase_ghost(*history_.oldest());
}

void Eviction::Queue::link(Entry& entry, Entry& newer) {
  entry.older_ = newer.older_;
  entry.newer_ = &newer;
  entry.older_->newer_ = entry.newer_->older_ = &entry;
}

void Eviction::Queue::unlink(Entry& entry) {
  entry.older_->newer_ = entry.newer_;
  entry.newer_->older_ = entry.older_;
}

}  // namespace tokenferry::kv
