#include <algorithm>

#include "kv/cache/index.hpp"

// The index's loose chunks: windows and states. Room is made from these, in this order:
//
// 1. Loose chunks whose chain is gone, since no hit can use them.
// 2. Interim chunks, while they take more than their part of the room.
// 3. Loose chunks that were last used before every chain was.
// 4. The chunk of a chain that `Eviction` chooses.
//
// So the state at the end of a sequence stays for as long as the policy keeps its chain.
namespace tokenferry::kv {
namespace {

/// Interim chunks may keep one part in so many. A full pool would otherwise lose them at once,
/// before a second question about the same document could use one.
constexpr std::int64_t kInterimParts = 8;
constexpr std::size_t kMostWanted = 1 << 16;

// A loose chunk's standing, which docs/reference/formats.md fixes.
constexpr std::uint64_t kLooseBit = std::uint64_t{1} << 63U;
constexpr unsigned kSeriesShift = 2;
constexpr unsigned kUsedShift = 16;

}  // namespace

std::shared_ptr<Lease> Index::pick(std::span<const Key> keys, std::vector<bool>& held) {
  auto found = std::make_shared<Lease>(shared_from_this(), true);
  held.assign(keys.size(), false);
  const std::scoped_lock lock(mutex_);
  for (std::size_t i = 0; i < keys.size(); ++i) {
    by_key_.prefetch(keys[std::min(i + 8, keys.size() - 1)]);
    Chunk* chunk = by_key_.find(keys[i]);
    held[i] = chunk != nullptr;
    if (held[i]) lease(*found->chunks_.emplace_back(chunk));
  }
  return found;
}

std::shared_ptr<Lease> Index::select(const Lease& lease, std::span<const std::int64_t> chunks) {
  auto found = std::make_shared<Lease>(shared_from_this(), true);
  const std::scoped_lock lock(mutex_);
  for (const std::int64_t chunk : chunks)
    this->lease(*found->chunks_.emplace_back(lease.chunks_[chunk]));
  return found;
}

void Index::extend(Lease& lease, std::span<const Key> keys) {
  const std::scoped_lock lock(mutex_);
  for (const Key& key : keys.subspan(lease.size())) {
    Chunk* chunk = by_key_.find(key);
    if (chunk == nullptr) return;
    this->lease(*lease.chunks_.emplace_back(chunk));
  }
}

void Index::rate(const Rating& rating) {
  const Prompt& prompt = *rating.prompt;
  const std::scoped_lock lock(mutex_);
  for (auto at = rating.worth == Worth::latest ? 0 : rating.first; at < rating.end; ++at) {
    const Key key = key_in(prompt.keys[at], rating.series);
    Chunk* chunk = by_key_.find(key);
    if (chunk == nullptr && rating.worth == Worth::shared) want(key);
    if (chunk == nullptr || !chunk->loose) continue;
    Worth worth = rating.worth;
    if (at < rating.first) {
      if (chunk->worth != Worth::latest) continue;
      worth = Worth::interim;
    }
    if (chunk->worth == Worth::shared && worth == Worth::interim) continue;
    if (wanted_.erase(name_of(key)) > 0 || chunk->worth == Worth::shared) worth = Worth::shared;
    set_queued(*chunk, false);
    chunk->worth = worth;
    chunk->used = eviction_.tick();
    chunk->series = prompt.series.front().reach == 0 ? rating.series : 0;
    link_to_chain(*chunk);
    set_queued(*chunk, true);
  }
}

void Index::want(const Key& key) {
  if (!wanted_.insert(name_of(key)).second) return;
  wanted_order_.push_back(name_of(key));
  if (wanted_order_.size() <= kMostWanted) return;
  wanted_.erase(wanted_order_.front());
  wanted_order_.pop_front();
}

/// The chunk must be out of its queues.
void Index::link_to_chain(Chunk& chunk) {
  if (chunk.series == 0) return;
  Chunk* chained = by_key_.find(key_in(chunk.key, chunk.series));
  chunk.orphaned = chained == nullptr || chained->loose;
  if (!chunk.orphaned) chained->series = std::max(chained->series, chunk.series);
}

void Index::orphan_loose_chunks(const Chunk& gone) {
  for (std::size_t series = 1; series <= gone.series; ++series) {
    Chunk* chunk = by_key_.find(key_in(gone.key, series));
    if (chunk == nullptr || !chunk->loose) continue;
    set_queued(*chunk, false);
    chunk->orphaned = true;
    set_queued(*chunk, true);
  }
}

/// A standing is only a hint, so a damaged one may have made the start of a chain look loose.
void Index::make_chain_start(Chunk& chunk) {
  set_queued(chunk, false);
  chunk.loose = false;
  eviction_.add(chunk, nullptr, name_of(chunk.key), bytes_of(chunk.records));
  if (Share* share = chunk.share) {
    auto& list = chunk.leases == 0 ? share->idle_ : share->leased_;
    chunk.in_share = list.insert(list.end(), &chunk);
  }
  if (chunk.leases == 0 && !Share::reserves(chunk.share)) eviction_.release(chunk);
}

Index::LooseQueue::Order& Index::LooseQueue::order_for(const Chunk& chunk) {
  if (chunk.orphaned) return orphaned;
  return chunk.worth == Worth::interim ? interim : valued;
}

void Index::set_queued(Chunk& chunk, bool queued) {
  if (std::exchange(chunk.queued, queued) == queued) return;
  for (LooseQueue* queue : {Share::reserves(chunk.share) ? nullptr : &loose_,
                            chunk.share == nullptr ? nullptr : &chunk.share->loose_}) {
    if (queue == nullptr) continue;
    LooseQueue::Order& order = queue->order_for(chunk);
    if (queued) {
      order.emplace(chunk.used, &chunk);
    } else {
      order.erase({chunk.used, &chunk});
    }
    if (&order == &queue->interim)
      queue->interim_bytes += (queued ? 1 : -1) * bytes_of(chunk.records);
  }
}

Index::Chunk* Index::loose_victim(LooseQueue& queue, const Chunk* rival) {
  const auto oldest = [this](const LooseQueue::Order& order) {
    while (!order.empty() && order.begin()->second->leases > 0)
      set_queued(*order.begin()->second, false);
    return order.empty() ? nullptr : order.begin()->second;
  };
  const auto stale = [rival](const Chunk* chunk) {
    return chunk != nullptr && (rival == nullptr || chunk->used <= rival->used);
  };
  if (Chunk* orphan = oldest(queue.orphaned)) return orphan;
  Chunk* interim = oldest(queue.interim);
  if (stale(interim) || queue.interim_bytes > queue.room / kInterimParts) return interim;
  Chunk* valued = oldest(queue.valued);
  return stale(valued) ? valued : nullptr;
}

std::uint64_t Index::standing_of(const Chunk& chunk) const {
  if (!chunk.loose) return eviction_.standing(chunk);
  return kLooseBit | (chunk.used << kUsedShift) | (std::uint64_t{chunk.series} << kSeriesShift) |
         static_cast<std::uint64_t>(chunk.worth);
}

bool Index::restore_loose(Chunk& chunk, std::uint64_t standing) {
  const std::uint64_t series = (standing % (1U << kUsedShift)) >> kSeriesShift;
  const auto worth = standing % (1U << kSeriesShift);
  if ((standing & kLooseBit) == 0 || series >= Series::kMost ||
      worth > static_cast<std::uint64_t>(Worth::shared)) {
    return false;
  }
  chunk.loose = true;
  chunk.used = (standing & ~kLooseBit) >> kUsedShift;
  chunk.series = series;
  chunk.worth = static_cast<Worth>(worth);
  return true;
}

}  // namespace tokenferry::kv
