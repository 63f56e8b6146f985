#include <algorithm>
#include <deque>
#include <iterator>

#include "kv/depot.hpp"

namespace tokenferry::kv {
namespace {

/// Chunks in the pool's spare room, which is theirs until the last tier has written them.
struct Spilled {
  explicit Spilled(Depot& depot)
      : turn(depot.spares[Pool::kSaveSpare]),
        index(std::make_shared<Index>(depot.pool.spare(Pool::kSaveSpare))),
        chunks(index->find({}, Use::transfer)) {}

  FairLock::Request turn;
  std::shared_ptr<Index> index;
  std::shared_ptr<Lease> chunks;
};

/// Saves up to `most` of the chunks from `first` on into room `from` an index, behind `prefix`.
/// False, with nothing added, if the job was cancelled.
bool save_pass(Depot& depot, Job& job, Room from, Lease& prefix, std::span<const Key> keys,
               const PageList& pages, std::int64_t first, std::int64_t most) {
  const std::int64_t end = std::min(std::ssize(keys), first + most);
  std::deque<Reservation> slices;
  for (std::int64_t next = first; slices.empty() || next < end;) {
    const std::int64_t count = std::min(end - next, depot.slice_chunks);
    Reservation& room = slices.emplace_back(from, count);
    Shipment shipment(depot.setting(), pages.part(next, count, depot.layout.chunk_pages),
                      keys.subspan(next), room);
    next += count;
    // With lower tiers, a further pass may read the same layers.
    if (!job.move(depot.mover, shipment, {.last = next == end && depot.tiers.empty()}))
      return false;
    if (room.chunks() < count) break;
  }
  for (auto lacking = keys.subspan(first); !slices.empty(); slices.pop_front()) {
    // The keys that the last slice has no records for count as skipped.
    const auto own = slices.size() == 1 ? lacking : lacking.first(slices.front().chunks());
    slices.front().commit(prefix, own);
    lacking = lacking.subspan(own.size());
  }
  return true;
}

/// Has the lower tiers write `prefix`. What the pool could not take goes down through its spare
/// room, a pass at a time, and is waited for: until then no lookup would find it. False if the job
/// was cancelled.
bool write_below(Depot& depot, Job& job, const std::shared_ptr<const std::vector<Key>>& keys,
                 const PageList& pages, const std::shared_ptr<Lease>& prefix) {
  const std::int64_t all = std::ssize(*keys);
  Tiers::Writing writing(depot.tiers, keys, job.account().tenant, job.promise());
  writing.add({depot.pool, prefix, 0});
  if (prefix->size() == all) return true;
  for (std::int64_t next = prefix->size();;) {
    if (next == all) job.pass_all_layers();
    if (!job.await_from_body([&](Seconds patience) { return writing.ended(patience); }))
      return false;
    next = writing.wanted(next);
    if (next == all) return true;
    const auto spilled = std::make_shared<Spilled>(depot);
    if (!job.await_turn(spilled->turn) ||
        !save_pass(depot, job, {*spilled->index}, *spilled->chunks, *keys, pages, next,
                   depot.pool.spare_chunks())) {
      return false;
    }
    writing.add({depot.pool, {spilled, spilled->chunks.get()}, next});
    next += spilled->chunks->size();
  }
}

}  // namespace

// What the store lacks is decided here and not in `save`. A tenant's saves run one at a time, so
// each sees all that earlier ones stored, and the index never holds a chunk that is half written.
std::int64_t run_save(Depot depot, Job& job, const std::shared_ptr<const std::vector<Key>>& keys,
                      const PageList& pages) {
  const std::int64_t all = std::ssize(*keys);
  const auto prefix = depot.index.find(*keys, Use::transfer);
  const std::int64_t held = prefix->size();

  // Chunks that wait for a lower tier are leased, and their room is worth waiting for.
  const std::int64_t spare = (depot.pool.bytes() / depot.layout.largest_chunk) - (all - held);
  const auto roomy = [&](Seconds patience) {
    if (held == all || depot.index.counts().leased <= spare || depot.tiers.written(patience))
      return true;
    depot.tiers.held_up(patience);
    return false;
  };
  if (!job.await_from_body(roomy) || !save_pass(depot, job, {depot.index, depot.share}, *prefix,
                                                *keys, pages, held, depot.pool.most_chunks())) {
    return 0;
  }
  if (depot.tiers.empty() || write_below(depot, job, keys, pages, prefix)) job.pass_all_layers();
  return prefix->size() - held;
}

}  // namespace tokenferry::kv
