#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <tuple>
#include <unordered_set>
#include <vector>

#include "core/deadline.hpp"
#include "kv/cache/eviction.hpp"
#include "kv/cache/key_table.hpp"
#include "kv/cache/sequence.hpp"
#include "kv/cache/space.hpp"

namespace tokenferry::kv {

class Lease;

/// Why chunks are wanted. Only a lookup shows that a prefix is worth keeping. Loose chunks are
/// neither a prefix, nor worth more for being leased.
enum class Use : std::uint8_t { lookup, transfer, loose };

inline Use transfer_of(const Sequence& sequence) {
  return sequence.loose() ? Use::loose : Use::transfer;
}

/// Which chunks are held, and where. It needs no device, and any thread may call it.
///
/// A lease always covers a whole prefix, and `Eviction` takes only a chunk that is not leased and
/// that nothing follows: no chunk outlives its prefix. Loose chunks are outside `Eviction`, and
/// index_loose.cpp says when they go. index_tenants.cpp has shares, pins and the drop of a tenant.
class Index : public std::enable_shared_from_this<Index> {
 public:
  /// A chunk that an earlier process left.
  struct Stored {
    Key key;
    std::int64_t before;  ///< The place of its prefix, earlier in the list; -1 for none.
    Extent extent;
    std::int64_t tag;
    std::uint64_t standing;  ///< From `survey`, or any other value.
  };
  struct Standing {
    std::int64_t tag;
    std::uint64_t standing;
  };
  /// Hears, under the index's lock, the tag of each chunk that is evicted, dropped or not taken.
  using Forgotten = std::function<void(std::int64_t tag)>;

  explicit Index(std::int64_t capacity) : Index(Extent{0, capacity}) {}
  explicit Index(Extent room, Forgotten forgotten = {});

  /// A part of the room for some chunks. They follow no others, nor others them.
  class Share;
  /// Its chunks take at most `bytes`. While they take no more than `reserved`, they make room for
  /// no others. It lasts as long as the index.
  Share* make_share(std::int64_t bytes, std::int64_t reserved = 0);

  /// Leases the longest prefix of `keys` that is held.
  std::shared_ptr<Lease> find(std::span<const Key> keys, Use use);

  // The next four are for loose chunks.
  /// Leases all of `keys` that are held, and says which those are.
  std::shared_ptr<Lease> pick(std::span<const Key> keys, std::vector<bool>& held);
  /// Leases some chunks of another lease.
  std::shared_ptr<Lease> select(const Lease& lease, std::span<const std::int64_t> chunks);
  /// Adds to a lease of the first of `keys` those that follow, as far as they are held.
  void extend(Lease& lease, std::span<const Key> keys);
  void rate(const Rating& rating);

  /// Room for a record, if evicting what is not leased can make it. It goes to `insert` or
  /// `give_back`, with the same `share`. In a full share, its own least recently used chunks go.
  std::optional<Extent> reserve(std::int64_t bytes, Share* share = nullptr);
  /// The free room behind all that is in use, which may be none.
  Extent reserve_rest();
  /// Adds chunks after those of `prefix`, and to that lease; keys without records count as refused.
  /// A chunk that another caller has added meanwhile is leased instead. `tags` may be empty.
  void insert(Lease& prefix, std::span<const Key> keys, std::vector<Records> chunks,
              std::span<const std::int64_t> tags = {}, Share* share = nullptr,
              std::int64_t raw_bytes = 0, Pseudonym tenant = 0);
  void give_back(const Records& records, Share* share = nullptr);

  /// Forgets a chunk of `lease` and all that follow it in any sequence. Their room is freed once no
  /// lease has them.
  void drop(const Lease& lease, std::int64_t chunk);

  /// Leases, for that long, what a restore needs at the last stop that is held and that the pins'
  /// part of the room can take. Returns that stop.
  std::int64_t pin(const Prompt& prompt, Share* share, Seconds time);

  /// Finds the tenants of restored chunks, outside the lock. `read` gives 0 for a chunk that names
  /// none, and nothing for one that is damaged. Such a chunk may be the `suspect`'s, and counts so.
  void attribute(Pseudonym suspect,
                 const std::function<std::optional<Pseudonym>(const Records&)>& read);
  /// Forgets and unpins a tenant's chunks, and counts them. Returns the room that leases still
  /// keep from being free.
  Records drop_tenant(const DropOrder& order, Erasure& erasure);
  /// Calls `visit`, while no caller can take them, with the first free bytes from `offset` on: at
  /// most `most`. Returns their end, or nothing if there are none.
  std::optional<std::int64_t> visit_free(std::int64_t offset, std::int64_t most,
                                         const std::function<void(Extent)>& visit);

  /// Fills an empty index. It leaves out what lies outside its room, what overlaps or repeats
  /// another chunk, and all that follow those.
  void restore(std::span<const Stored> chunks);
  /// What `restore` needs to evict as this index would.
  [[nodiscard]] std::vector<Standing> survey() const;
  /// The standing of a chunk of `lease`, as `survey` would give it.
  [[nodiscard]] std::uint64_t standing(const Lease& lease, std::int64_t chunk) const;

  ChunkCounts counts();
  /// For an index whose keys have labels. The first call counts, and starts to keep count.
  Usages inventory();

 private:
  friend class Lease;

  struct Chunk;
  /// Pins sort by their end, and then from the end of a sequence back.
  using Pin = std::tuple<Deadline::Clock::time_point, std::int64_t, Chunk*>;

  struct Chunk : Eviction::Entry {
    Key key;
    Chunk* before = nullptr;  // Null at the start of a sequence.
    // The newest chunk that follows this one. Trying it first spares most look-ups the hash table,
    // whose cache misses cost a fifth as much as hashing the tokens.
    Chunk* after = nullptr;
    std::int32_t leases = 0;
    bool dropped = false;
    bool loose = false;
    // These three are a loose chunk's.
    bool queued = false;
    bool orphaned = false;  // Whether the first chain lacks the chunk of the same number.
    Worth worth = Worth::interim;
    // A loose chunk's series, or 0 if its prompt has no chain. In the first chain, the last series
    // that may have a loose chunk of the same number.
    std::uint16_t series = 0;
    std::uint64_t used = 0;  // By `Eviction::now`.
    std::int64_t raw_bytes = 0;
    Pseudonym tenant = 0;
    const Pin* pin = nullptr;  // Its entry in `pins_`.
    Records records;
    std::int64_t tag = 0;
    std::list<Chunk>::iterator self;
    Share* share = nullptr;
    std::list<Chunk*>::iterator in_share;
  };

  /// Loose chunks, oldest first. One that is leased stays in it until it is in the way.
  struct LooseQueue {
    using Order = std::set<std::pair<std::uint64_t, Chunk*>>;

    Order& order_for(const Chunk& chunk);

    std::int64_t room;  // Of the index or the share.
    std::int64_t interim_bytes = 0;
    Order orphaned{};
    Order interim{};
    Order valued{};
  };

  Chunk& make(const Key& key, Chunk* before, Records records, std::int64_t tag);
  void lease(Chunk& chunk);
  void release(std::span<Chunk* const> chunks);
  void release_one(Chunk& chunk);
  void evict(Chunk& chunk);
  void forget(Chunk& chunk);
  void erase(Chunk& chunk);
  /// `sign` is 1 for a chunk that can now be found, and -1 for one that no longer can.
  void count_label(const Chunk& chunk, int sign);
  void free_room(const Records& records, Share* share);

  // In index_loose.cpp.
  void set_queued(Chunk& chunk, bool queued);
  /// The loose chunk that goes before `rival`, the oldest idle chunk of a chain. Either may be
  /// null.
  Chunk* loose_victim(LooseQueue& queue, const Chunk* rival);
  void link_to_chain(Chunk& chunk);
  void orphan_loose_chunks(const Chunk& gone);
  void make_chain_start(Chunk& chunk);
  void want(const Key& key);
  [[nodiscard]] std::uint64_t standing_of(const Chunk& chunk) const;
  /// Makes the chunk loose, if `standing` is a loose chunk's.
  static bool restore_loose(Chunk& chunk, std::uint64_t standing);

  // In index_tenants.cpp.
  /// Evicts one chunk, for a record of that share. False if none can go.
  bool make_room(Share* share, std::int64_t bytes);
  Chunk* share_victim(Share& share);
  void evict_from_share(Chunk& chunk);
  struct HeldSeries;
  /// Of the chunks before `end`. A chain ends where it first lacks one.
  [[nodiscard]] HeldSeries held_of(const Prompt& prompt, std::size_t series,
                                   std::int64_t end) const;
  [[nodiscard]] std::int64_t room_to_pin(const Share* share) const;
  void pin_one(Chunk& chunk, std::int64_t number, Deadline::Clock::time_point until);
  void unpin(Chunk& chunk);
  void end_pins();

  mutable std::mutex mutex_;
  Extent room_;
  Forgotten forgotten_;
  Space space_;
  Eviction eviction_;
  std::list<Chunk> chunks_;  // Each lies behind the chunk before it.
  KeyTable<Chunk> by_key_;
  std::vector<Eviction::Entry*> found_;  // Of the lookup at hand.
  ChunkCounts counts_;
  std::optional<Usages> usages_;
  std::list<Share> shares_;
  std::vector<Share*> reserving_;
  std::set<Pin> pins_;
  std::int64_t pinned_bytes_ = 0;
  LooseQueue loose_{room_.bytes};
  std::unordered_set<std::uint64_t> wanted_;  // Names of loose chunks that lookups have lacked,
  std::deque<std::uint64_t> wanted_order_;    // oldest first.
};

class Index::Share {
 public:
  Share(std::int64_t bytes, std::int64_t reserved)
      : bytes_(bytes), reserved_(reserved), loose_{reserved > 0 ? reserved : bytes} {}

  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

 private:
  friend class Index;

  /// Such a share's chunks are no victims of `Eviction`, nor in the index's queue of loose chunks.
  static bool reserves(const Share* share) { return share != nullptr && share->reserved_ > 0; }

  std::int64_t bytes_;
  std::int64_t reserved_;
  std::int64_t taken_ = 0;
  std::int64_t pinned_ = 0;
  // A lease is released from its end, so nothing follows the first of these.
  std::list<Chunk*> idle_;
  std::list<Chunk*> leased_;
  LooseQueue loose_;  // These are in neither list.
};

/// Keeps a prefix, or loose chunks, from eviction.
class Lease {
 public:
  Lease(std::shared_ptr<Index> index, bool loose) : index_(std::move(index)), loose_(loose) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { index_->release(chunks_); }

  [[nodiscard]] std::int64_t size() const { return std::ssize(chunks_); }
  [[nodiscard]] const Records& records(std::int64_t chunk) const { return chunks_[chunk]->records; }
  [[nodiscard]] std::int64_t tag(std::int64_t chunk) const { return chunks_[chunk]->tag; }

 private:
  friend class Index;
  std::shared_ptr<Index> index_;
  bool loose_;
  std::vector<Index::Chunk*> chunks_;
};

}  // namespace tokenferry::kv
