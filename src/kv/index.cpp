#include "kv/index.hpp"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <utility>

namespace tokenferry::kv {

std::shared_ptr<Lease> Index::find(std::span<const Key> keys) {
  auto lease = std::make_shared<Lease>(shared_from_this());
  lease->chunks_.reserve(keys.size());
  const std::scoped_lock lock(mutex_);
  std::optional<Chunks::iterator> guess;
  for (const Key& key : keys) {
    if (!guess || std::memcmp((*guess)->key.data(), key.data(), key.size()) != 0) {
      const auto found = by_key_.find(key);
      if (found == by_key_.end()) break;
      guess = found->second;
    }
    const auto chunk = *guess;
    guess = chunk->after;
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

void Index::insert(Lease& prefix, std::span<const Key> keys, std::vector<Records> chunks) {
  const std::scoped_lock lock(mutex_);
  counts_.refused += std::ssize(keys) - std::ssize(chunks);
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    Chunk* before = prefix.chunks_.empty() ? nullptr : &*prefix.chunks_.back();
    const auto chunk =
        leased_.insert(leased_.end(), {keys[i], std::move(chunks[i]), 1, before, std::nullopt});
    prefix.chunks_.push_back(chunk);
    // The prefix may have been dropped while these were saved.
    chunk->dropped = before != nullptr && before->dropped;
    if (chunk->dropped) continue;
    if (before != nullptr) before->after = chunk;
    by_key_.emplace(keys[i], chunk);
    for (const Extent extent : chunk->records) counts_.stored_bytes += extent.bytes;
    ++counts_.inserted;
  }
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
