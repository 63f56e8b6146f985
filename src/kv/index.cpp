#include "kv/index.hpp"

#include <algorithm>
#include <iterator>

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
    if (--chunk->leases == 0) idle_.splice(idle_.end(), leased_, chunk);
  }
}

std::vector<Slot> Index::reserve(std::int64_t count) {
  std::vector<Slot> taken;
  taken.reserve(count);
  const std::scoped_lock lock(mutex_);
  while (std::ssize(taken) < count) {
    if (!free_.empty()) {
      taken.push_back(free_.back());
      free_.pop_back();
    } else if (never_used_ < slots_) {
      taken.push_back(never_used_++);
    } else if (!idle_.empty()) {
      taken.push_back(idle_.front().slot);
      evict_oldest();
    } else {
      break;
    }
  }
  counts_.refused += count - std::ssize(taken);
  // Neighbouring slots then hold neighbouring chunks, which move in one copy.
  std::ranges::sort(taken);
  return taken;
}

void Index::evict_oldest() {
  const auto oldest = idle_.begin();
  if (oldest->before != nullptr && oldest->before->after == oldest) oldest->before->after.reset();
  by_key_.erase(oldest->key);
  idle_.erase(oldest);
  ++counts_.evicted;
}

void Index::insert(Lease& prefix, std::span<const Key> keys, std::span<const Slot> slots) {
  const std::scoped_lock lock(mutex_);
  for (std::size_t i = 0; i < slots.size(); ++i) {
    Chunk* before = prefix.chunks_.empty() ? nullptr : &*prefix.chunks_.back();
    const auto chunk = leased_.insert(leased_.end(), {keys[i], slots[i], 1, before, std::nullopt});
    if (before != nullptr) before->after = chunk;
    prefix.chunks_.push_back(chunk);
    by_key_.emplace(keys[i], chunk);
    ++counts_.inserted;
  }
}

void Index::give_back(std::span<const Slot> slots) {
  const std::scoped_lock lock(mutex_);
  free_.insert(free_.end(), slots.rbegin(), slots.rend());
}

Index::Counts Index::counts() const {
  const std::scoped_lock lock(mutex_);
  Counts counts = counts_;
  counts.chunks = std::ssize(by_key_);
  counts.leased = std::ssize(leased_);
  return counts;
}

}  // namespace tokenferry::kv
