#include "kv/client/store.hpp"

#include <algorithm>
#include <iterator>
#include <limits>
#include <utility>

#include "core/check.hpp"
#include "kv/cache/tiers/disk.hpp"
#include "kv/cache/tiers/remote.hpp"
#include "observe/hooks.hpp"

namespace tokenferry::kv {
namespace {

constexpr std::int64_t kLeastSliceChunks = 4;  // Few enough for a one-chunk load to wait for.
constexpr std::int64_t kMostSpareBytes = std::int64_t{64} << 20;

KVStoreOptions checked(KVStoreOptions options, bool remote) {
  const char* operation = "KVStore";
  if (options.model.empty()) refuse(operation, "model must name the weights, got an empty string");
  require_range(operation, "the shard count", options.shard_count, 1, 1 << 20);
  require_range(operation, "the shard index", options.shard_index, 0, options.shard_count - 1);
  require_range(operation, "page_tokens", options.page_tokens, 1, 1 << 20);
  require_range(operation, "chunk_tokens", options.chunk_tokens, 1, 1 << 20);
  if (options.chunk_tokens % options.page_tokens != 0) {
    refuse(operation, "chunk_tokens must be a multiple of page_tokens = ", options.page_tokens,
           ", got ", options.chunk_tokens);
  }
  check_timeout(operation, options.timeout);
  if (options.disk_capacity && !options.disk) refuse(operation, "disk_capacity needs disk");
  if (options.disk && options.disk->empty())
    refuse(operation, "disk must name a folder, got an empty path");
  if ((options.disk || remote) && options.seal && !options.key_file) {
    refuse(operation, "a sealed ", options.disk ? "disk" : "remote",
           " tier needs a key_file, since random keys die with the store; "
           "make one with tokenferry keygen");
  }
  // A rate costs a thread.
  require_range<std::size_t>(operation, "the number of quotas", options.quotas.size(), 0, 1024);
  for (const auto& [tenant, quota] : options.quotas) {
    const std::int64_t most = std::numeric_limits<std::int64_t>::max();
    require_range(operation, "a quota's pool", quota.pool.value_or(0), 0, most);
    require_range(operation, "a quota's rate", quota.rate.value_or(1), 1, most);
  }
  return options;
}

record::KeyRing ring_for(const KVStoreOptions& options, bool tiered) {
  if (!options.key_file) return tiered ? record::KeyRing::blank() : record::KeyRing::random();
  auto ring = record::KeyRing::read("KVStore", *options.key_file);
  if (ring.role() == KeyRole::auditor) {
    throw AccessDenied(
        concat("KVStore: key_file ", *options.key_file, " is an auditor's, which opens no KV"));
  }
  return ring;
}

/// The cache that a store has for itself.
CacheOptions own_cache(const KVStoreOptions& options, const ChunkFormat& format,
                       const record::KeyRing& ring, const std::shared_ptr<RemoteQueue>& remote,
                       int numa_node) {
  if (options.capacity < format.largest) {
    refuse("KVStore", "capacity must hold one chunk, which may take ", format.largest,
           " bytes, got ", options.capacity);
  }
  const std::int64_t spare = std::min(options.capacity / 4, kMostSpareBytes) / format.largest;
  CacheOptions cache{options.capacity, std::max<std::int64_t>(1, spare) * format.largest, numa_node,
                     options.timeout};
  for (const auto& [tenant, quota] : options.quotas) {
    if (quota.pool) cache.quotas[tenant] = *quota.pool;
  }
  if (options.disk) {
    DiskOptions disk{*options.disk,
                     {{}, options.seal ? 1U : 0U, options.seal ? ring.generation() : 0},
                     options.disk_capacity,
                     options.shard_count,
                     stored_chunk::largest(format)};
    std::copy_n(ring.id().begin(), disk.owner.ring.size(), disk.owner.ring.begin());
    if (options.shard_count > 1)
      disk.path /= concat("shard-", options.shard_index, "-of-", options.shard_count);
    cache.tiers.emplace_back(std::bind_front(open_disk, disk, options.log));
  }
  if (remote) {
    remote->largest_value = stored_chunk::largest(format);
    cache.tiers.emplace_back(
        std::bind_front(open_remote, remote, options.seal, ring.generation(), options.log));
  }
  return cache;
}

/// Two writers of one page would leave a mixture in it.
void check_distinct(std::span<const std::int32_t> ids, std::int64_t page_count) {
  std::vector<bool> seen(page_count);
  for (const std::int32_t id : ids) {
    if (seen[id]) refuse("load", "page_ids must differ from each other, got ", id, " twice");
    seen[id] = true;
  }
}

}  // namespace

Store::Store(const Pages& pages, KVStoreOptions options, const Hardware& hardware,
             const std::shared_ptr<RemoteQueue>& remote) try
    : options_(checked(std::move(options), remote != nullptr)),
      layout_("KVStore", pages, options_.chunk_tokens / options_.page_tokens, options_.pack),
      format_(layout_.format(options_.seal)),
      ring_(ring_for(options_, options_.disk || remote)),
      keys_(options_, layout_),
      backend_(hardware.open_backend(layout_.device)),
      device_name_(hardware.device_name.empty() ? to_string(layout_.device) : hardware.device_name),
      slice_chunks_(std::max(kLeastSliceChunks, hardware.slice_bytes / layout_.chunk_raw_bytes)),
      cache_(open_cache(own_cache(options_, format_, ring_, remote, backend_->numa_node()))),
      pool_(std::make_unique<PinnedPool>(*backend_, cache_->memory(), hardware.pin_bytes)),
      scheduler_(options_) {
  const auto make_mover = [&](Direction direction, bool from_tiers, bool short_loads) {
    const std::int64_t fitting = options_.capacity / format_.smallest;
    return hardware.make_mover({direction, *backend_, *pool_, layout_, options_.timeout,
                                short_loads ? std::min(slice_chunks_, fitting) : fitting,
                                from_tiers, short_loads});
  };
  saver_.mover = make_mover(Direction::save, false, false);
  loader_.mover = make_mover(Direction::load, false, false);
  if (options_.disk || remote) tier_loader_.mover = make_mover(Direction::load, true, false);
  if (options_.short_loads_pass) short_loader_.mover = make_mover(Direction::load, false, true);
  if (observe::on() && options_.key_file)
    observe::post(
        {observe::KeyEvent{"use", std::nullopt, record::to_hex(ring_.id()).substr(0, 16)}});
} catch (const Error&) {
  observe::post_refusal("KVStore", nullptr, "its key file");  // A path may name a tenant.
  throw;
}

std::shared_ptr<const Sequence> Store::sequence_of(std::vector<Key> keys,
                                                   const std::string& tenant) const {
  return std::make_shared<const Sequence>(Sequence{std::move(keys), format_, tenant});
}

record::TenantKeys Store::admit(const char* operation, const std::string& tenant) const {
  observe::admit(operation);
  try {
    return ring_.of(operation, tenant);
  } catch (const AccessDenied&) {
    observe::post_refusal(operation, &tenant);
    throw;
  }
}

Transfer Store::save(std::span<const std::int32_t> tokens, std::span<const std::int32_t> page_ids,
                     const KeyScope& scope, Stream stream) {
  auto tenant = admit("save", scope.tenant);
  const auto sequence = sequence_of(keys_.of("save", tenant.naming, tokens, scope), scope.tenant);
  const auto lock = enter("save");
  const std::int64_t chunks = std::ssize(sequence->keys);
  PageList pages{select_pages("save", page_ids, 0, chunks * options_.chunk_tokens)};
  // The job opens the write. A tenant's saves run one at a time, so each sees all that the earlier
  // ones have stored.
  auto body = [this, tenant = std::move(tenant), sequence, pages = std::move(pages)](Job& job) {
    // Holds this save's promise until its tier writes end, so that a stopping observer waits.
    const auto on_written = [sequence, promise = job.promise()](
                                const char* tier, std::int64_t count, std::int64_t bytes) {
      if (observe::on()) observe::post({observe::Written{sequence->tenant, tier, count, bytes}});
    };
    const LeaseHandle write = cache_->open_write(sequence, on_written);
    saved_chunks_ += run_save(context(job, saver_, tenant, *sequence, write), job, pages);
  };
  return submit(Scheduler::Kind::save, scope.tenant, chunks, stream, std::move(body));
}

TransferContext Store::context(const Job& job, SharedMover& main_mover,
                               const record::TenantKeys& keys, const Sequence& sequence,
                               LeaseHandle lease) {
  const bool overtakes = job.sliced && short_loader_.mover && &main_mover != &saver_;
  return {layout_,
          *pool_,
          *cache_,
          std::move(lease),
          sequence.keys,
          overtakes ? short_loader_ : main_mover,
          job.sliced ? slice_chunks_ : std::numeric_limits<std::int64_t>::max(),
          {keys, options_.pack ? record::Codec::bfloat16 : record::Codec::none,
           options_.seal ? record::Cipher::chacha20_poly1305 : record::Cipher::none},
          options_.page_tokens};
}

Hit Store::lookup(std::span<const std::int32_t> tokens, const KeyScope& scope) {
  const observe::Range range("lookup", "");
  const bool observed = observe::on();
  const auto begin = observed ? observe::Clock::now() : observe::Time();
  const auto sequence = sequence_of(
      keys_.of("lookup", admit("lookup", scope.tenant).naming, tokens, scope), scope.tenant);
  enter("lookup").unlock();  // The cache may wait for the network.
  Hit hit;
  hit.found_ = std::make_shared<Found>(Found{sequence, cache_->lookup(sequence)});
  hit.tokens_ = hit.found_->prefix.held * options_.chunk_tokens;
  lookup_tokens_ += std::ssize(tokens);
  hit_tokens_ += hit.tokens_;
  if (observed) {
    const observe::Interval call{{begin}, {observe::Clock::now()}};
    observe::post({observe::Lookup{scope.tenant, call, std::ssize(tokens), hit.tokens_}});
  }
  return hit;
}

Transfer Store::load(const Hit& hit, std::span<const std::int32_t> page_ids,
                     const LoadOptions& options) {
  const auto lock = enter("load");
  if (!hit.found_) refuse("load", "the hit has been released");
  const auto& [sequence, prefix] = *hit.found_;
  const std::int64_t start = options.start;
  const std::int64_t stop = options.stop.value_or(hit.tokens_);
  require_range("load", "stop", stop, 0, hit.tokens_);
  require_range("load", "start", start, 0, stop);
  if (start % options_.page_tokens != 0 || stop % options_.page_tokens != 0) {
    refuse("load", "start and stop must be multiples of page_tokens = ", options_.page_tokens,
           ", got ", start, " and ", stop);
  }
  PageList pages{select_pages("load", page_ids, start, stop),
                 start % options_.chunk_tokens / options_.page_tokens};
  check_distinct(pages.ids, layout_.page_count);

  const std::int64_t first = start / options_.chunk_tokens;
  const std::int64_t chunks = pages.chunks(layout_.chunk_pages);
  // The read has a lease of its own, so the caller may release the hit at once.
  LeaseHandle read = cache_->open_read(*prefix.lease, first, first + chunks);
  if (!read) refuse("load", "the hit is from another store, or from before reset");
  const bool pooled = stop <= prefix.pooled * options_.chunk_tokens;
  auto body = [this, &mover = pooled ? loader_ : tier_loader_,
               tenant = admit("load", sequence->tenant), sequence = sequence,
               read = std::move(read), first, pages = std::move(pages)](Job& job) {
    run_load(context(job, mover, tenant, *sequence, read), job, pages, first);
  };
  return submit(pooled ? Scheduler::Kind::load : Scheduler::Kind::fetch, sequence->tenant, chunks,
                options.stream, std::move(body));
}

std::vector<std::int32_t> Store::select_pages(const char* operation,
                                              std::span<const std::int32_t> page_ids,
                                              std::int64_t start, std::int64_t stop) const {
  if (start == stop) return {};
  const std::int64_t begin = start / options_.page_tokens;
  const std::int64_t end = stop / options_.page_tokens;
  if (std::ssize(page_ids) < end) {
    refuse(operation, "page_ids must name ", end, " pages for ", stop, " tokens, got ",
           page_ids.size());
  }
  for (auto i = begin; i < end; ++i) {
    if (page_ids[i] < 0 || page_ids[i] >= layout_.page_count) {
      refuse(operation, "page_ids must be from 0 to ", layout_.page_count - 1, ", got ",
             page_ids[i], " at position ", i);
    }
  }
  return {page_ids.begin() + begin, page_ids.begin() + end};
}

Transfer Store::submit(Scheduler::Kind kind, const std::string& tenant, std::int64_t chunks,
                       Stream stream, Job::Body body) {
  const char* operation = kind == Scheduler::Kind::save ? "save" : "load";
  refuse_capture(operation, *backend_, stream);
  auto job =
      std::make_shared<Job>(backend_, layout_.layers.size(), stream, options_.timeout,
                            observe::Transfer{operation, tenant, device_name_}, std::move(body));
  job->pages_in_place = pages_in_place_;
  scheduler_.submit(kind, chunks, job);
  return Transfer(std::move(job));
}

bool Store::flush() {
  enter("flush").unlock();
  scheduler_.finish_saves("flush");
  if (const auto failure = scheduler_.take_failure()) std::rethrow_exception(failure);
  return cache_->flush("flush");
}

void Store::rebind(const Pages& pages, PageCheck in_place) {
  const auto lock = enter("rebind");
  Layout layout("rebind", pages, layout_.chunk_pages, options_.pack);
  layout_.check_matches("rebind", layout);
  settle("rebind", false);
  require_open("rebind");
  layout_ = std::move(layout);
  pages_in_place_ = std::move(in_place);
}

void Store::reset() {
  const auto lock = enter("reset");
  settle("reset", true);  // The tiers' writes read the pool.
  require_open("reset");
  scheduler_.take_failure();
  saved_chunks_ = lookup_tokens_ = hit_tokens_ = 0;
  if (observe::on()) observe::post({observe::Reset{}});
  cache_->clear("reset");
}

KVStoreStats Store::stats() {
  const auto lock = enter("stats");
  const auto [counts, tiers] = cache_->stats();
  std::int64_t staging_bytes = 0;
  for (const SharedMover* shared : {&saver_, &loader_, &tier_loader_, &short_loader_})
    staging_bytes += shared->mover ? shared->mover->staging_bytes() : 0;
  KVStoreStats stats{.pool_bytes = options_.capacity,
                     .raw_bytes = counts.chunks * layout_.chunk_raw_bytes,
                     .stored_bytes = counts.stored_bytes,
                     .staging_bytes = staging_bytes,
                     .chunks = counts.chunks,
                     .leased_chunks = counts.leased,
                     .saved_chunks = saved_chunks_,
                     .skipped_chunks = counts.refused,
                     .evicted_chunks = counts.evicted,
                     .lookup_tokens = lookup_tokens_,
                     .hit_tokens = hit_tokens_,
                     .pinned = pool_->pinned()};
  if (tiers.contains("disk")) stats.disk = tiers.at("disk");
  if (tiers.contains("remote")) stats.remote = tiers.at("remote");
  return stats;
}

// After an interrupt in either wait, another call goes on from there.
void Store::close() {
  const std::scoped_lock lock(mutex_);
  settle("close", false);
  closed_ = true;
  cache_->close("close");
  for (SharedMover* shared : {&saver_, &loader_, &tier_loader_, &short_loader_})
    shared->mover.reset();
  pool_.reset();
  if (const auto failure = scheduler_.take_failure()) std::rethrow_exception(failure);
}

std::unique_lock<InterruptibleMutex> Store::enter(const char* operation) {
  std::unique_lock lock(mutex_);
  require_open(operation);
  return lock;
}

void Store::require_open(const char* operation) const {
  if (closed_) refuse(operation, "the store is closed");
}

void Store::settle(const char* operation, bool with_tiers) {
  // The lock keeps other threads out, but a signal handler may add a job during a wait.
  for (std::int64_t before = -1; before != scheduler_.submitted();) {
    before = scheduler_.submitted();
    scheduler_.finish_all(operation);
    if (with_tiers) cache_->flush(operation);
  }
}

}  // namespace tokenferry::kv
