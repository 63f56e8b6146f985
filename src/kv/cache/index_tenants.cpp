#include <algorithm>
#include <utility>

#include "kv/cache/index.hpp"

// What the index does for tenants: shares, pins and drops.
namespace tokenferry::kv {
namespace {

/// Pins may take one part in so many of the room, of a quota and of a reserved share.
constexpr std::int64_t kPinnedParts = 2;

}  // namespace

Index::Share* Index::make_share(std::int64_t bytes, std::int64_t reserved) {
  const std::scoped_lock lock(mutex_);
  Share* share = &shares_.emplace_back(bytes, reserved);
  if (reserved > 0) reserving_.push_back(share);
  return share;
}

// A share that is beyond its reserved bytes gives up its least recently used chunk, if that is
// older than what the rest of the index would give up.
bool Index::make_room(Share* share, std::int64_t bytes) {
  Chunk* beyond = nullptr;
  for (Share* other : reserving_) {
    if (other->taken_ + (other == share ? bytes : 0) <= other->reserved_) continue;
    Chunk* own = share_victim(*other);
    if (own != nullptr && (beyond == nullptr || own->used < beyond->used)) beyond = own;
  }
  const auto* oldest = static_cast<const Chunk*>(eviction_.oldest());
  Chunk* loose = loose_victim(loose_, oldest);
  const Chunk* rival = loose == nullptr ? oldest : loose;
  if (rival != nullptr && (beyond == nullptr || rival->used < beyond->used)) {
    Chunk* victim = loose == nullptr ? static_cast<Chunk*>(eviction_.evict()) : loose;
    if (victim != nullptr) {
      evict(*victim);
      return true;
    }
  }
  if (beyond == nullptr && Share::reserves(share)) beyond = share_victim(*share);
  if (beyond != nullptr) evict_from_share(*beyond);
  return beyond != nullptr;
}

Index::Chunk* Index::share_victim(Share& share) {
  Chunk* oldest = share.idle_.empty() ? nullptr : share.idle_.front();
  Chunk* loose = loose_victim(share.loose_, oldest);
  return loose == nullptr ? oldest : loose;
}

void Index::evict_from_share(Chunk& chunk) {
  if (!chunk.loose) eviction_.remove(chunk);
  evict(chunk);
}

/// With sums over the chunks before each place.
struct Index::HeldSeries {
  /// The first chunk that a restore at `stop` needs.
  [[nodiscard]] std::int64_t first(std::int64_t stop) const {
    return reach == 0 ? 0 : stop - std::min(stop, reach);
  }

  std::int64_t reach;
  std::vector<Chunk*> chunks{};
  std::vector<std::int64_t> missing{0};
  std::vector<std::int64_t> unpinned_bytes{0};
};

Index::HeldSeries Index::held_of(const Prompt& prompt, std::size_t series, std::int64_t end) const {
  HeldSeries held{prompt.series[series].reach};
  const bool loose = held.reach > 0;
  for (std::int64_t at = 0; at < end; ++at) {
    Chunk* chunk = by_key_.find(key_in(prompt.keys[at], series));
    const Chunk* before = loose || at == 0 ? nullptr : held.chunks.back();
    if (chunk != nullptr && (chunk->loose != loose || chunk->before != before)) chunk = nullptr;
    if (chunk == nullptr && !loose) break;
    const auto bytes = chunk != nullptr && chunk->pin == nullptr ? bytes_of(chunk->records) : 0;
    held.chunks.push_back(chunk);
    held.missing.push_back(held.missing.back() + (chunk == nullptr ? 1 : 0));
    held.unpinned_bytes.push_back(held.unpinned_bytes.back() + bytes);
  }
  return held;
}

std::int64_t Index::pin(const Prompt& prompt, Share* share, Seconds time) {
  const std::scoped_lock lock(mutex_);
  end_pins();
  std::vector<HeldSeries> all;
  std::int64_t stop = std::ssize(prompt.keys);
  for (std::size_t series = 0; series < prompt.series.size(); ++series)
    stop = std::ssize(all.emplace_back(held_of(prompt, series, stop)).chunks);
  const auto fits = [&, room = room_to_pin(share)] {
    std::int64_t bytes = 0;
    for (const HeldSeries& held : all) {
      if (held.missing[stop] > held.missing[held.first(stop)]) return false;
      bytes += held.unpinned_bytes[stop] - held.unpinned_bytes[held.first(stop)];
    }
    return bytes <= room;
  };
  while (stop > 0 && !fits()) --stop;
  const auto until = Deadline(time).end();
  for (const HeldSeries& held : all) {
    for (auto at = held.first(stop); at < stop; ++at) pin_one(*held.chunks[at], at, until);
  }
  return stop;
}

// Pins count against their tenant's reserved share first, and then against the room that is not
// reserved. So nobody's pins keep another tenant from its share.
std::int64_t Index::room_to_pin(const Share* share) const {
  std::int64_t unreserved = room_.bytes;
  std::int64_t pinned = pinned_bytes_;
  for (const Share* one : reserving_) {
    unreserved -= one->reserved_;
    pinned -= std::min(one->pinned_, one->reserved_ / kPinnedParts);
  }
  const std::int64_t common = (unreserved / kPinnedParts) - pinned;
  if (share == nullptr) return common;
  const auto own = std::max<std::int64_t>(0, (share->reserved_ / kPinnedParts) - share->pinned_);
  return std::min(common + own, (share->bytes_ / kPinnedParts) - share->pinned_);
}

void Index::pin_one(Chunk& chunk, std::int64_t number, Deadline::Clock::time_point until) {
  if (chunk.pin == nullptr) {
    lease(chunk);
    pinned_bytes_ += bytes_of(chunk.records);
    if (chunk.share != nullptr) chunk.share->pinned_ += bytes_of(chunk.records);
  } else {
    until = std::max(until, std::get<0>(*chunk.pin));
    pins_.erase(Pin(*chunk.pin));
  }
  chunk.pin = &*pins_.emplace(until, -number, &chunk).first;
}

void Index::unpin(Chunk& chunk) {
  pins_.erase(Pin(*std::exchange(chunk.pin, nullptr)));
  pinned_bytes_ -= bytes_of(chunk.records);
  if (chunk.share != nullptr) chunk.share->pinned_ -= bytes_of(chunk.records);
  release_one(chunk);
}

void Index::end_pins() {
  if (pins_.empty()) return;
  const auto now = Deadline::Clock::now();
  while (!pins_.empty() && std::get<0>(*pins_.begin()) <= now) unpin(*std::get<2>(*pins_.begin()));
}

// All chunks of a chain have one tenant. Each is read all the same: version 2 has no check of the
// name, and after a power failure a slot may lead to another tenant's chunk.
void Index::attribute(Pseudonym suspect,
                      const std::function<std::optional<Pseudonym>(const Records&)>& read) {
  std::vector<std::pair<Key, Records>> unknown;
  std::unique_lock lock(mutex_);
  for (const Chunk& chunk : chunks_) {
    if (!chunk.dropped && chunk.tenant == 0) unknown.emplace_back(chunk.key, chunk.records);
  }
  std::vector<Key> damaged;
  for (const auto& [key, records] : unknown) {
    lock.unlock();
    const auto tenant = read(records);
    lock.lock();
    if (!tenant) damaged.push_back(key);
    if (Chunk* chunk = by_key_.find(key)) chunk->tenant = tenant.value_or(0);
  }
  // A chunk that names none is of its chain's tenant. Where the names differ, the suspect's counts.
  for (auto next = chunks_.end(); next != chunks_.begin();) {
    const Chunk& chunk = *--next;
    if (chunk.dropped || chunk.before == nullptr) continue;
    if (chunk.before->tenant == 0 || chunk.tenant == suspect) chunk.before->tenant = chunk.tenant;
  }
  for (Chunk& chunk : chunks_) {
    if (!chunk.dropped && chunk.before != nullptr && chunk.tenant == 0)
      chunk.tenant = chunk.before->tenant;
  }
  for (const Key& key : damaged) {
    if (Chunk* chunk = by_key_.find(key)) chunk->tenant = suspect;
  }
}

Records Index::drop_tenant(const DropOrder& order, Erasure& erasure) {
  const auto chosen = [&](const Chunk& chunk) {
    // One that a load has dropped as damaged keeps its room while it is leased.
    return chunk.tenant == order.tenant ||
           (chunk.tenant == 0 && (order.unattributed || chunk.dropped));
  };
  const std::scoped_lock lock(mutex_);
  for (auto pin = pins_.begin(); pin != pins_.end();) {
    if (Chunk& chunk = *std::get<2>(*pin++); chosen(chunk)) unpin(chunk);
  }
  Records leased;
  std::vector<Chunk*> idle;
  for (Chunk& chunk : chunks_) {
    const bool follows = !chunk.dropped && chunk.before != nullptr && chunk.before->dropped;
    if (!follows && !chosen(chunk)) {
      erasure.unattributed += chunk.tenant == 0 ? 1 : 0;
      continue;
    }
    if (chunk.leases > 0) leased.insert(leased.end(), chunk.records.begin(), chunk.records.end());
    if (chunk.dropped) continue;
    chunk.tenant = order.tenant;
    ++erasure.chunks;
    erasure.bytes += bytes_of(chunk.records);
    if (!chunk.loose) eviction_.remove(chunk);
    forget(chunk);
    if (chunk.leases == 0) idle.push_back(&chunk);
  }
  for (Chunk* chunk : idle) erase(*chunk);
  return leased;
}

std::optional<std::int64_t> Index::visit_free(std::int64_t offset, std::int64_t most,
                                              const std::function<void(Extent)>& visit) {
  const std::scoped_lock lock(mutex_);
  auto gap = space_.gap_from(offset);
  if (!gap) return std::nullopt;
  gap->bytes = std::min(gap->bytes, most);
  visit(*gap);
  return gap->offset + gap->bytes;
}

}  // namespace tokenferry::kv
