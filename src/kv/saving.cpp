#include <algorithm>
#include <iterator>

#include "kv/depot.hpp"

namespace tokenferry::kv {
namespace {

/// Saves up to `most` of the chunks from `first` on into room `from` an index, behind `prefix`.
/// False if the job was cancelled.
bool save_pass(Depot& depot, Job& job, Room from, Lease& prefix, std::span<const Key> keys,
               const PageList& pages, std::int64_t first, std::int64_t most) {
  const auto lacking = keys.subspan(first);
  Reservation room(from, std::min(std::ssize(lacking), most));
  Shipment shipment(depot.setting(), pages.part(first, room.chunks(), depot.layout.chunk_pages),
                    lacking, room);
  // With lower tiers, a further pass may read the same layers.
  if (!job.move(depot.mover, shipment, {.last = depot.tiers.empty()})) return false;
  room.commit(prefix, lacking);
  return true;
}

}  // namespace

// What the store lacks is decided here and not in `save`. Saves run one at a time, so each sees all
// that earlier ones stored, and the index never holds a chunk that is half written.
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
  const std::int64_t gained = prefix->size() - held;
  if (depot.tiers.empty()) return gained;

  // What the pool cannot take goes down through its spare room, a pass at a time.
  Tiers::Writing writing(depot.tiers, keys, job.account().tenant, job.promise());
  writing.add({depot.pool, prefix, 0});
  for (std::int64_t next = prefix->size(); next < all;) {
    if (!job.await_from_body([&](Seconds patience) { return depot.tiers.written(patience); }))
      return gained;
    next = writing.wanted(next);
    if (next == all) break;
    const auto index = std::make_shared<Index>(depot.pool.spare(Pool::kSaveSpare));
    const auto pass = index->find({}, Use::transfer);
    if (!save_pass(depot, job, {*index}, *pass, *keys, pages, next, depot.pool.spare_chunks()))
      return gained;
    writing.add({depot.pool, pass, next});
    next += pass->size();
  }
  job.pass_all_layers();
  return gained;
}

}  // namespace tokenferry::kv
