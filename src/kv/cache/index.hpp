#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "kv/cache/eviction.hpp"
#include "kv/cache/key_table.hpp"
#include "kv/cache/space.hpp"

namespace tokenferry::kv {

class Lease;

/// Why chunks are wanted. Only a lookup shows that a prefix is worth keeping.
enum class Use : std::uint8_t { lookup, transfer };

/// Which chunks are held, and where. It needs no device, and any thread may call it.
///
/// A lease always covers a whole prefix, and `Eviction` takes only a chunk that is not leased and
/// that nothing follows: no chunk outlives its prefix.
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

  /// A part of the room that some chunks may not exceed. They follow no others, nor others them.
  class Share;
  /// It lasts as long as the index.
  Share* make_share(std::int64_t bytes);

  /// Leases the longest prefix of `keys` that is held.
  std::shared_ptr<Lease> find(std::span<const Key> keys, Use use);

  /// Room for a record, if evicting what is not leased can make it. It goes to `insert` or
  /// `give_back`, with the same `share`. In a full share, its own least recently used chunks go.
  std::optional<Extent> reserve(std::int64_t bytes, Share* share = nullptr);
  /// The free room behind all that is in use, which may be none.
  Extent reserve_rest();
  /// Adds chunks after those of `prefix`, and to that lease; keys without records count as refused.
  /// A chunk that another caller has added meanwhile is leased instead. `tags` may be empty.
  void insert(Lease& prefix, std::span<const Key> keys, std::vector<Records> chunks,
              std::span<const std::int64_t> tags = {}, Share* share = nullptr);
  void give_back(const Records& records, Share* share = nullptr);

  /// Forgets a chunk of `lease` and all that follow it in any sequence. Their room is freed once no
  /// lease has them.
  void drop(const Lease& lease, std::int64_t chunk);

  /// Fills an empty index. It leaves out what lies outside its room, what overlaps or repeats
  /// another chunk, and all that follow those.
  void restore(std::span<const Stored> chunks);
  /// What `restore` needs to evict as this index would.
  [[nodiscard]] std::vector<Standing> survey() const;
  /// The standing of a chunk of `lease`, as `survey` would give it.
  [[nodiscard]] std::uint64_t standing(const Lease& lease, std::int64_t chunk) const;

  [[nodiscard]] ChunkCounts counts() const;

 private:
  friend class Lease;

  struct Chunk : Eviction::Entry {
    Key key;
    Chunk* before = nullptr;  // Null at the start of a sequence.
    // The newest chunk that follows this one. Trying it first spares most look-ups the hash table,
    // whose cache misses cost a fifth as much as hashing the tokens.
    Chunk* after = nullptr;
    std::int32_t leases = 0;
    bool dropped = false;
    Records records;
    std::int64_t tag = 0;
    std::list<Chunk>::iterator self;
    Share* share = nullptr;
    std::list<Chunk*>::iterator in_share;
  };

  Chunk& make(const Key& key, Chunk* before, Records records, std::int64_t tag);
  void lease(Chunk& chunk);
  void release(std::span<Chunk* const> chunks);
  void forget(Chunk& chunk);
  void erase(Chunk& chunk);
  void free_room(const Records& records, Share* share);

  mutable std::mutex mutex_;
  Extent room_;
  Forgotten forgotten_;
  Space space_;
  Eviction eviction_;
  std::list<Chunk> chunks_;  // Each lies behind the chunk before it.
  KeyTable<Chunk> by_key_;
  std::vector<Eviction::Entry*> found_;  // Of the lookup at hand.
  ChunkCounts counts_;
  std::list<Share> shares_;
};

class Index::Share {
 public:
  explicit Share(std::int64_t bytes) : left_(bytes) {}

 private:
  friend class Index;
  std::int64_t left_;
  // A lease is released from its end, so nothing follows the first of these.
  std::list<Chunk*> idle_;
  std::list<Chunk*> leased_;
};

/// Keeps a prefix from eviction.
class Lease {
 public:
  explicit Lease(std::shared_ptr<Index> index) : index_(std::move(index)) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { index_->release(chunks_); }

  [[nodiscard]] std::int64_t size() const { return std::ssize(chunks_); }
  [[nodiscard]] const Records& records(std::int64_t chunk) const { return chunks_[chunk]->records; }
  [[nodiscard]] std::int64_t tag(std::int64_t chunk) const { return chunks_[chunk]->tag; }

 private:
  friend class Index;
  std::shared_ptr<Index> index_;
  std::vector<Index::Chunk*> chunks_;
};

}  // namespace tokenferry::kv
