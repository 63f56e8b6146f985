#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <unordered_map>
#include <vector>

#include "kv/cache/reuse.hpp"
#include "record/digest.hpp"

namespace tokenferry::kv {

/// Chooses what an index evicts: the end of a sequence that `Reuse` expects the fewest hits of.
///
/// It also follows what LRU would hold in the same room, and keeps an account of its own hits less
/// LRU's, plus an allowance for each chunk looked up. Every chunk that LRU holds and it does not
/// may yet cost one hit, so it evicts such a chunk only while the account covers them all. Whatever
/// the traffic, then, it is never further behind LRU than the allowance.
///
/// It reads no clock and draws no random number. For one thread at a time.
class Eviction {
 public:
  /// The policy's part of a chunk, which must stay in place from `add` to `evict` or `remove`. What
  /// it remembers of a chunk that is gone, a ghost, is an entry too.
  class Entry {
   public:
    [[nodiscard]] std::uint64_t stamp() const { return stamp_; }

   private:
    friend class Eviction;
    enum class State : std::uint8_t {
      leased,
      recent,     // Held, and LRU would hold it too.
      overdue,    // Held, and LRU would have evicted it.
      early,      // A ghost that LRU would hold.
      missed,     // A ghost that LRU would have hit. Its save is expected.
      gone,       // A ghost that LRU would have evicted too.
      announced,  // The first unknown chunk of a lookup, which tells the save its kind.
    };

    Entry* older_ = nullptr;
    Entry* newer_ = nullptr;
    Entry* before_ = nullptr;
    std::uint64_t name_ = 0;   // Two chunks with one name only mislead the policy.
    std::uint64_t stamp_ = 0;  // Unique, and above those of the idle chunks that follow it.
    std::int64_t epoch_ = 0;
    std::int32_t followers_ = 0;
    std::uint8_t kind_ = 0;
    std::uint8_t lookups_ = 0;
    State state_ = State::leased;
  };

  /// A chunk that an earlier process left.
  struct Restored {
    Entry* entry;
    Entry* before;
    std::uint64_t name;
    std::int64_t bytes;
    std::uint64_t standing;
  };

  explicit Eviction(std::int64_t capacity);
  Eviction(const Eviction&) = delete;
  Eviction& operator=(const Eviction&) = delete;
  ~Eviction() = default;

  /// A lookup has found `held`, and lacks the rest of its keys. Comes before they are leased.
  void look_up(std::span<Entry* const> held, std::span<const record::Digest> lacking);
  /// A transfer lacks these keys, and is likely to add them.
  void expect(std::span<const record::Digest> lacking) { find_ghosts(lacking); }
  /// For a chunk's first lease, from the start of a sequence on.
  void lease(Entry& entry);
  /// For a chunk's last lease, from the end of a sequence back.
  void release(Entry& entry);
  /// A new chunk, which is leased, as is the one before it.
  void add(Entry& entry, Entry* before, std::uint64_t name, std::int64_t bytes);
  /// Takes out the chunk to be evicted. Null if all are leased.
  Entry* evict();
  /// Takes out a chunk without a trace. Those that follow it must go too, before it is freed.
  void remove(Entry& entry);

  /// Bits 0 to 7 count the chunk's lookups, and bits 8 to 62 are its place in the order of last
  /// use. Disks keep it, so docs/reference/formats.md fixes the encoding. `restore` takes any
  /// value.
  [[nodiscard]] std::uint64_t standing(const Entry& entry) const;
  /// Fills an empty policy with idle chunks, each listed after the one before it.
  void restore(std::span<const Restored> chunks);

  /// The least recently used of the chunks that can be evicted. Null if all are leased.
  [[nodiscard]] const Entry* oldest() const;
  /// The newest place in the order of last use.
  [[nodiscard]] std::uint64_t now() const { return stamp_; }
  /// Takes a new place in that order, after `earlier` too, for a chunk outside the policy.
  std::uint64_t tick(std::uint64_t earlier = 0) { return stamp_ = std::max(stamp_, earlier) + 1; }

  [[nodiscard]] std::int64_t ghosts() const { return std::ssize(ghosts_); }

 private:
  using State = Entry::State;

  /// Oldest first.
  class Queue {
   public:
    Queue() { ends_.older_ = ends_.newer_ = &ends_; }
    Queue(const Queue&) = delete;
    Queue& operator=(const Queue&) = delete;
    ~Queue() = default;

    Entry* oldest() { return ends_.newer_ == &ends_ ? nullptr : ends_.newer_; }
    void push(Entry& entry) { link(entry, ends_); }
    static void link(Entry& entry, Entry& newer);
    static void unlink(Entry& entry);

   private:
    Entry ends_;
  };

  /// Time passes as chunks are saved.
  struct Period {
    std::int64_t least_bytes;
    std::int64_t least_chunks;
    std::int64_t saved_bytes = 0;
    std::int64_t saved_chunks = 0;

    bool ends_with(std::int64_t bytes);
  };

  static Reuse::Cohort cohort(const Entry& entry) { return {entry.epoch_, entry.kind_}; }
  std::int64_t find_ghosts(std::span<const record::Digest> lacking);
  void learn(std::span<Entry* const> held, std::span<const record::Digest> unknown);
  [[nodiscard]] Entry* choose() const;
  void age_lru(std::int64_t room);
  void mark_end(Entry& entry);
  void unmark_end(const Entry& entry);
  void move_ghost(Entry& ghost, State state);
  void erase_ghost(Entry& ghost);
  void prune_ghosts();

  Reuse reuse_;
  Period epoch_;
  // A chunk is not evicted early for a whole period of grace after its use. A prompt that is saved
  // piece by piece would lose its start, and save it again.
  Period grace_;
  std::uint64_t stamp_ = 0;
  std::uint64_t settling_ = 0;  // The stamp when this period of grace began,
  std::uint64_t settled_ = 0;   // and when the one before did.
  // The idle chunks that nothing follows, by kind and stamp. Only they can be evicted.
  std::array<std::map<std::uint64_t, Entry*>, Reuse::kKinds> ends_;
  Queue lru_;      // The recent and the early entries.
  Queue history_;  // The other ghosts.
  std::unordered_map<std::uint64_t, Entry> ghosts_;
  std::vector<Entry*> found_;  // The ghosts of the lookup at hand.
  std::int64_t held_ = 0;
  std::int64_t overdue_ = 0;
  std::int64_t early_ = 0;
  double account_ = 0;  // In hits.
};

}  // namespace tokenferry::kv
