#include "kv/cache/index.hpp"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

#include "kv/cache/radix_sort.hpp"

namespace tokenferry::kv {
namespace {

struct Located {
  std::uint64_t offset;
  std::int64_t bytes;
  std::size_t chunk;
};

/// By offset.
std::vector<Located> located_within(Extent room, std::span<const Index::Stored> chunks) {
  std::vector<Located> located;
  located.reserve(chunks.size());
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    const auto [offset, bytes] = chunks[i].extent;
    if (offset >= room.offset && bytes > 0 && bytes <= room.offset + room.bytes - offset)
      located.push_back({static_cast<std::uint64_t>(offset), bytes, i});
  }
  radix_sort(located, &Located::offset);
  return located;
}

}  // namespace

Index::Index(Extent room, Forgotten forgotten)
    : room_(room),
      forgotten_(forgotten ? std::move(forgotten) : [](std::int64_t) {}),
      space_(0),
      eviction_(room.bytes) {
  space_.give_back(room);
}

std::shared_ptr<Lease> Index::find(std::span<const Key> keys, Use use) {
  auto found = std::make_shared<Lease>(shared_from_this(), use == Use::loose);
  if (found->loose_) {
    extend(*found, keys);
    return found;
  }
  std::vector<Chunk*> chunks;
  chunks.reserve(keys.size());
  const std::scoped_lock lock(mutex_);
  Chunk* guess = nullptr;
  for (const Key& key : keys) {
    if (guess == nullptr || std::memcmp(guess->key.data(), key.data(), key.size()) != 0) {
      guess = by_key_.find(key);
      // A server's client may send keys in any order.
      if (guess == nullptr || guess->before != (chunks.empty() ? nullptr : chunks.back())) break;
      if (guess->loose) make_chain_start(*guess);
    }
    chunks.push_back(guess);
    guess = guess->after;
  }
  if (use == Use::lookup) {
    found_.assign(chunks.begin(), chunks.end());
    eviction_.look_up(found_, keys.subspan(chunks.size()));
  } else {
    eviction_.expect(keys.subspan(chunks.size()));
  }
  for (Chunk* chunk : chunks) lease(*chunk);
  found->chunks_ = std::move(chunks);
  return found;
}

void Index::lease(Chunk& chunk) {
  if (!chunk.loose) chunk.used = eviction_.now();
  if (chunk.leases++ > 0) return;
  ++counts_.leased;
  if (chunk.loose) return;
  eviction_.lease(chunk);
  if (Share* share = chunk.share)
    share->leased_.splice(share->leased_.end(), share->idle_, chunk.in_share);
}

void Index::release(std::span<Chunk* const> chunks) {
  const std::scoped_lock lock(mutex_);
  for (auto left = chunks.size(); left > 0; --left) release_one(*chunks[left - 1]);
}

void Index::release_one(Chunk& chunk) {
  if (--chunk.leases > 0) return;
  --counts_.leased;
  if (chunk.share != nullptr && !chunk.loose)
    chunk.share->idle_.splice(chunk.share->idle_.end(), chunk.share->leased_, chunk.in_share);
  if (chunk.dropped) {
    erase(chunk);
  } else if (chunk.loose) {
    set_queued(chunk, true);
  } else if (Share::reserves(chunk.share)) {
    eviction_.tick();
  } else {
    eviction_.release(chunk);
  }
}

std::optional<Extent> Index::reserve(std::int64_t bytes, Share* share) {
  const std::scoped_lock lock(mutex_);
  if (bytes > room_.bytes) return std::nullopt;
  end_pins();
  while (share != nullptr && share->bytes_ - share->taken_ < bytes) {
    Chunk* victim = share_victim(*share);
    if (victim == nullptr) return std::nullopt;
    evict_from_share(*victim);
  }
  auto room = space_.take(bytes);
  while (!room && make_room(share, bytes)) room = space_.take(bytes);
  if (room && share != nullptr) share->taken_ += room->bytes;
  return room;
}

Extent Index::reserve_rest() {
  const std::scoped_lock lock(mutex_);
  return space_.take_before(room_.offset + room_.bytes);
}

void Index::insert(Lease& prefix, std::span<const Key> keys, std::vector<Records> chunks,
                   std::span<const std::int64_t> tags, Share* share, std::int64_t raw_bytes,
                   Pseudonym tenant) {
  const std::scoped_lock lock(mutex_);
  counts_.refused += std::ssize(keys) - std::ssize(chunks);
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    const std::int64_t tag = tags.empty() ? 0 : tags[i];
    Chunk* before = prefix.loose_ || prefix.chunks_.empty() ? nullptr : prefix.chunks_.back();
    Chunk* held = by_key_.find(keys[i]);
    // The prefix may have been dropped while these were saved, or be another than the key's.
    const bool orphan =
        (before != nullptr && before->dropped) || (held != nullptr && held->before != before);
    if (!orphan && held != nullptr) {
      free_room(chunks[i], share);
      forgotten_(tag);
      if (held->loose && !prefix.loose_) make_chain_start(*held);
      prefix.chunks_.push_back(held);
      lease(*held);
      continue;
    }
    const auto bytes = bytes_of(chunks[i]);
    Chunk& chunk = make(keys[i], before, std::move(chunks[i]), tag);
    chunk.share = share;
    chunk.loose = prefix.loose_;
    chunk.raw_bytes = raw_bytes;
    chunk.tenant = tenant;
    if (share != nullptr && !chunk.loose)
      chunk.in_share = share->idle_.insert(share->idle_.end(), &chunk);
    prefix.chunks_.push_back(&chunk);
    lease(chunk);
    if (orphan) {
      chunk.dropped = true;
      forgotten_(tag);
      continue;
    }
    if (before != nullptr) before->after = &chunk;
    by_key_.insert(chunk);
    if (!chunk.loose) eviction_.add(chunk, before, name_of(keys[i]), bytes);
    count_label(chunk, 1);
    counts_.stored_bytes += bytes;
    counts_.raw_bytes += raw_bytes;
  }
}

Index::Chunk& Index::make(const Key& key, Chunk* before, Records records, std::int64_t tag) {
  Chunk& chunk = chunks_.emplace_back();
  chunk.key = key;
  chunk.before = before;
  chunk.records = std::move(records);
  chunk.tag = tag;
  chunk.self = std::prev(chunks_.end());
  return chunk;
}

void Index::restore(std::span<const Stored> chunks) {
  const std::scoped_lock lock(mutex_);
  const std::int64_t room_end = room_.offset + room_.bytes;
  const auto by_offset = located_within(room_, chunks);
  std::vector<bool> kept(chunks.size());
  std::uint64_t taken = 0;
  for (const auto& [offset, bytes, i] : by_offset) {
    kept[i] = offset >= taken;
    if (kept[i]) taken = offset + bytes;
  }

  by_key_.reserve(chunks.size());
  std::vector<Chunk*> made(chunks.size());
  std::vector<bool> followed(chunks.size());
  for (const Stored& stored : chunks) {
    if (stored.before >= 0) followed[stored.before] = true;
  }
  std::vector<Eviction::Restored> restored;
  restored.reserve(chunks.size());
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    const Stored& stored = chunks[i];
    Chunk* before = stored.before < 0 ? nullptr : made[stored.before];
    const bool whole = kept[i] && (stored.before < 0 || before != nullptr);
    by_key_.prefetch(chunks[std::min(i + 8, chunks.size() - 1)].key);
    if (!whole || by_key_.find(stored.key) != nullptr) {
      kept[i] = false;
      forgotten_(stored.tag);
      continue;
    }
    made[i] = &make(stored.key, before, {stored.extent}, stored.tag);
    by_key_.insert(*made[i]);
    if (before != nullptr) before->after = made[i];
    if (before != nullptr || followed[i] || !restore_loose(*made[i], stored.standing))
      restored.push_back(
          {made[i], before, name_of(stored.key), stored.extent.bytes, stored.standing});
    counts_.stored_bytes += stored.extent.bytes;
  }
  eviction_.restore(restored);
  for (Chunk& chunk : chunks_) {
    if (!chunk.loose) {
      chunk.used = chunk.stamp();
      continue;
    }
    eviction_.tick(chunk.used);
    link_to_chain(chunk);
    set_queued(chunk, true);
  }

  space_ = Space(0);
  std::int64_t end = room_.offset;
  for (const Located& located : by_offset) {
    if (!kept[located.chunk]) continue;
    const auto offset = static_cast<std::int64_t>(located.offset);
    space_.give_back({end, offset - end});
    end = offset + located.bytes;
  }
  space_.give_back({end, room_end - end});
}

std::vector<Index::Standing> Index::survey() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Standing> all;
  all.reserve(by_key_.size());
  for (const Chunk& chunk : chunks_) {
    if (!chunk.dropped) all.push_back({chunk.tag, standing_of(chunk)});
  }
  return all;
}

std::uint64_t Index::standing(const Lease& lease, std::int64_t chunk) const {
  const std::scoped_lock lock(mutex_);
  return standing_of(*lease.chunks_[chunk]);
}

void Index::give_back(const Records& records, Share* share) {
  const std::scoped_lock lock(mutex_);
  free_room(records, share);
}

void Index::free_room(const Records& records, Share* share) {
  for (const Extent extent : records) space_.give_back(extent);
  if (share != nullptr) share->taken_ -= bytes_of(records);
}

void Index::drop(const Lease& lease, std::int64_t chunk) {
  const std::scoped_lock lock(mutex_);
  Chunk& first = *lease.chunks_[chunk];
  if (first.dropped) return;
  if (first.loose) {
    forget(first);
    return;
  }
  std::vector<Chunk*> idle;
  for (auto next = first.self; next != chunks_.end(); ++next) {
    Chunk& one = *next;
    if (one.dropped || (&one != &first && (one.before == nullptr || !one.before->dropped)))
      continue;
    eviction_.remove(one);
    forget(one);
    if (one.leases == 0) idle.push_back(&one);
  }
  for (Chunk* one : idle) erase(*one);
}

void Index::evict(Chunk& chunk) {
  forget(chunk);
  erase(chunk);
  ++counts_.evicted;
}

/// Makes a chunk impossible to find.
void Index::forget(Chunk& chunk) {
  chunk.dropped = true;
  if (chunk.before != nullptr && chunk.before->after == &chunk) chunk.before->after = nullptr;
  by_key_.erase(chunk);
  forgotten_(chunk.tag);
  count_label(chunk, -1);
  counts_.stored_bytes -= bytes_of(chunk.records);
  counts_.raw_bytes -= chunk.raw_bytes;
  chunk.loose ? set_queued(chunk, false) : orphan_loose_chunks(chunk);
}

void Index::erase(Chunk& chunk) {
  free_room(chunk.records, chunk.share);
  if (chunk.share != nullptr && !chunk.loose) chunk.share->idle_.erase(chunk.in_share);
  chunks_.erase(chunk.self);
}

void Index::count_label(const Chunk& chunk, int sign) {
  if (!usages_) return;
  Usage& usage = (*usages_)[label_of(chunk.key)];
  usage = {usage.chunks + sign, usage.bytes + (sign * bytes_of(chunk.records))};
  if (usage.chunks == 0) usages_->erase(label_of(chunk.key));
}

Usages Index::inventory() {
  const std::scoped_lock lock(mutex_);
  if (usages_) return *usages_;
  const Usages& all = usages_.emplace();
  for (const Chunk& chunk : chunks_) {
    if (!chunk.dropped) count_label(chunk, 1);
  }
  return all;
}

ChunkCounts Index::counts() {
  const std::scoped_lock lock(mutex_);
  end_pins();
  ChunkCounts counts = counts_;
  counts.chunks = by_key_.size();
  return counts;
}

}  // namespace tokenferry::kv
