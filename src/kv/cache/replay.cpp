#include "kv/cache/replay.hpp"

#include <algorithm>
#include <cstring>
#include <list>
#include <unordered_map>

#include "core/check.hpp"
#include "kv/cache/index.hpp"

namespace tokenferry::kv {
namespace {

/// Any size gives the same hits, if fractions of the capacity are not rounded to whole chunks.
constexpr std::int64_t kReplayedBytes = 4096;

}  // namespace

Replay::Replay(std::span<const std::int32_t> ids, std::span<const std::int32_t> lengths) {
  require_range("replay", "the number of chunks", std::ssize(ids), 0, kMostChunks);
  for (const std::int32_t length : lengths) {
    require_range("replay", "a prompt's length", length, 0, kMostChunks);
    starts_.push_back(starts_.back() + length);
  }
  if (starts_.back() != ids.size())
    refuse("replay", "lengths must add up to ", ids.size(), ", got ", starts_.back());

  std::unordered_map<std::uint64_t, std::int32_t> numbers;
  chunks_.reserve(ids.size());
  for (std::size_t index = 0; index < lengths.size(); ++index) {
    std::uint32_t before = ~0U;
    for (const std::uint32_t id : ids.subspan(starts_[index], lengths[index])) {
      const auto [found, fresh] =
          numbers.try_emplace((std::uint64_t{before} << 32) | id, distinct_);
      if (fresh) ++distinct_;
      chunks_.push_back(found->second);
      before = found->second;
    }
  }
}

std::span<const std::int32_t> Replay::prompt(std::size_t index) const {
  return std::span(chunks_).subspan(starts_[index], starts_[index + 1] - starts_[index]);
}

std::int64_t Replay::hits(std::int64_t capacity) const {
  capacity = std::clamp<std::int64_t>(capacity, 0, distinct_);
  const auto index = std::make_shared<Index>(capacity * kReplayedBytes);
  std::int64_t hits = 0;
  std::vector<Key> keys;
  for (std::size_t at = 0; at + 1 < starts_.size(); ++at) {
    keys.clear();
    for (const std::int32_t chunk : prompt(at))
      std::memcpy(keys.emplace_back().data(), &chunk, sizeof chunk);
    hits += index->find(keys, Use::lookup)->size();

    const auto prefix = index->find(keys, Use::transfer);
    const auto lacking = std::span(keys).subspan(prefix->size());
    std::vector<Records> records;
    while (records.size() < lacking.size()) {
      const auto room = index->reserve(kReplayedBytes);
      if (!room) break;
      records.push_back({*room});
    }
    index->insert(*prefix, lacking, std::move(records));
  }
  return hits;
}

std::int64_t Replay::lru_hits(std::int64_t capacity) const {
  std::list<std::int32_t> held;  // Oldest first.
  std::vector places(distinct_, held.end());
  std::int64_t hits = 0;
  for (std::size_t at = 0; at + 1 < starts_.size(); ++at) {
    auto before = held.end();
    for (const std::int32_t chunk : prompt(at)) {
      if (places[chunk] == held.end()) {
        places[chunk] = held.insert(before, chunk);
      } else {
        held.splice(before, held, places[chunk]);
        ++hits;
      }
      before = places[chunk];
    }
    for (; !held.empty() && std::ssize(held) > capacity; held.pop_front())
      places[held.front()] = held.end();
  }
  return hits;
}

}  // namespace tokenferry::kv
