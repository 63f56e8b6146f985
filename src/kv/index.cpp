#include "kv/index.hpp"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <utility>

namespace tokenferry::kv {

Index::Index(Extent room, Forgotten forgotten)
    : room_(room), forgotten_(forgotten ? std::move(forgotten) : [](std::int64_t) {}), space_(0) {
  space_.give_back(room);
}

std::shared_ptr<Lease> Index::find(std::span<const Key> keys, Use use) {
  auto lease = std::make_shared<Lease>(shared_from_this());
  lease->chunks_.reserve(keys.size());
  const std::scoped_lock lock(mutex_);
  ++clock_;
  std::optional<Chunks::iterator> guess;
  for (const Key& key : keys) {
    if (!guess || std::memcmp((*guess)->key.data(), key.data(), key.size()) != 0) {
      const auto found = by_key_.find(key);
      if (found == by_key_.end()) break;
      guess = found->second;
    }
    const auto chunk = *guess;
    guess = chunk->after;
    if (use == Use::lookup) chunk->used = clock_;
    if (chunk->leases++ == 0) leased_.splice(leased_.end(), idle_, chunk);
    lease->chunks_.push_back(chunk);
  }
  return lease;
}

void Index::release(std::span<const Chunks::iterator> chunks) {
  const std::scoped_lock lock(mutex_);
  for (auto left = chunks.size(); left > 0; --left) {
    const auto chunk = chunks[left - 1];
    if (--chunk->leases > 0) continue;
    chunk->dropped ? erase(leased_, chunk) : idle_.splice(idle_.end(), leased_, chunk);
  }
}

std::optional<Extent> Index::reserve(std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  auto room = space_.take(bytes);
  for (; !room && !idle_.empty(); room = space_.take(bytes)) {
    forget(idle_.front());
    erase(idle_, idle_.begin());
    ++counts_.evicted;
  }
  return room;
}

Extent Index::reserve_rest() {
  const std::scoped_lock lock(mutex_);
  return space_.take_before(room_.offset + room_.bytes);
}

void Index::insert(Lease& prefix, std::span<const Key> keys, std::vector<Records> chunks,
                   std::span<const std::int64_t> tags) {
  const std::scoped_lock lock(mutex_);
  counts_.refused += std::ssize(keys) - std::ssize(chunks);
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    const std::int64_t tag = tags.empty() ? 0 : tags[i];
    Chunk* before = prefix.chunks_.empty() ? nullptr : &*prefix.chunks_.back();
    // The prefix may have been dropped while these were saved.
    const bool orphan = before != nullptr && before->dropped;
    if (const auto held = by_key_.find(keys[i]); !orphan && held != by_key_.end()) {
      for (const Extent extent : chunks[i]) space_.give_back(extent);
      forgotten_(tag);
      if (held->second->leases++ == 0) leased_.splice(leased_.end(), idle_, held->second);
      prefix.chunks_.push_back(held->second);
      continue;
    }
    const auto chunk = leased_.insert(leased_.end(), {keys[i], std::move(chunks[i]), 1, before,
                                                      std::nullopt, tag, clock_, orphan});
    prefix.chunks_.push_back(chunk);
    if (orphan) {
      forgotten_(tag);
      continue;
    }
    if (before != nullptr) before->after = chunk;
    by_key_.emplace(keys[i], chunk);
    for (const Extent extent : chunk->records) counts_.stored_bytes += extent.bytes;
    ++counts_.inserted;
  }
}

void Index::restore(std::span<const Stored> chunks) {
  const std::scoped_lock lock(mutex_);
  std::vector<std::pair<std::int64_t, std::size_t>> by_offset(chunks.size());
  for (std::size_t i = 0; i < chunks.size(); ++i) by_offset[i] = {chunks[i].extent.offset, i};
  std::ranges::sort(by_offset);
  std::vector<bool> fits(chunks.size());
  std::int64_t end = room_.offset;
  for (const auto& [offset, i] : by_offset) {
    const std::int64_t bytes = chunks[i].extent.bytes;
    fits[i] = offset >= end && bytes > 0 && bytes <= room_.offset + room_.bytes - offset;
    if (fits[i]) end = offset + bytes;
  }

  by_key_.reserve(chunks.size());
  std::vector<Chunk*> made(chunks.size());
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    const Stored& stored = chunks[i];
    Chunk* before = stored.before < 0 ? nullptr : made[stored.before];
    if (!fits[i] || (stored.before >= 0 && before == nullptr) || by_key_.contains(stored.key)) {
      forgotten_(stored.tag);
      continue;
    }
    const auto used = before == nullptr ? stored.standing : std::min(stored.standing, before->used);
    idle_.push_front({stored.key, {stored.extent}, 0, before, std::nullopt, stored.tag, used});
    by_key_.emplace(stored.key, idle_.begin());
    made[i] = &idle_.front();
    counts_.stored_bytes += stored.extent.bytes;
    clock_ = std::max(clock_, used);
  }
  idle_.sort([](const Chunk& one, const Chunk& other) { return one.used < other.used; });

  space_ = Space(0);
  end = room_.offset;
  for (const auto& [offset, i] : by_offset) {
    if (made[i] == nullptr) continue;
    if (offset > end) space_.give_back({end, offset - end});
    end = offset + chunks[i].extent.bytes;
  }
  space_.give_back({end, room_.offset + room_.bytes - end});
}

std::vector<Index::Standing> Index::survey() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Standing> all;
  for (const auto& [key, chunk] : by_key_) all.push_back({chunk->tag, chunk->used});
  return all;
}

std::uint64_t Index::standing(const Lease& lease, std::int64_t chunk) const {
  const std::scoped_lock lock(mutex_);
  return lease.chunks_[chunk]->used;
}

void Index::give_back(const Records& records) {
  const std::scoped_lock lock(mutex_);
  for (const Extent extent : records) space_.give_back(extent);
}

void Index::drop(const Lease& lease, std::int64_t chunk) {
  const std::scoped_lock lock(mutex_);
  forget(*lease.chunks_[chunk]);
  // Leased chunks lie behind the chunk before them, and idle ones ahead of it.
  const auto follow = [this](Chunk& one) {
    if (one.before != nullptr && one.before->dropped) forget(one);
  };
  std::ranges::for_each(leased_, follow);
  std::ranges::for_each(idle_ | std::views::reverse, follow);
  for (auto next = idle_.begin(); next != idle_.end();) {
    if (const auto one = next++; one->dropped) erase(idle_, one);
  }
}

/// Makes a chunk impossible to find.
void Index::forget(Chunk& chunk) {
  if (std::exchange(chunk.dropped, true)) return;
  Chunk* before = chunk.before;
  if (before != nullptr && before->after && &**before->after == &chunk) before->after.reset();
  by_key_.erase(chunk.key);
  forgotten_(chunk.tag);
  for (const Extent extent : chunk.records) counts_.stored_bytes -= extent.bytes;
}

void Index::erase(Chunks& list, Chunks::iterator chunk) {
  for (const Extent extent : chunk->records) space_.give_back(extent);
  list.erase(chunk);
}

Index::Counts Index::counts() const {
  const std::scoped_lock lock(mutex_);
  Counts counts = counts_;
  counts.chunks = std::ssize(by_key_);
  counts.leased = std::ssize(leased_);
  return counts;
}

}  // namespace tokenferry::kv
