#include "kv/client/store.hpp"

#include <algorithm>
#include <iterator>
#include <limits>
#include <utility>

#include "core/check.hpp"
#include "kv/client/cache_options.hpp"
#include "kv/client/drop.hpp"
#include "observe/hooks.hpp"

namespace tokenferry::kv {
namespace {

constexpr std::int64_t kLeastSliceChunks = 4;  // Few enough for a one-chunk load to wait for.
/// In a pass of a store whose pool is a server's, and so of no known size.
constexpr std::int64_t kMostSharedChunks = 1 << 16;

KVStoreOptions checked(KVStoreOptions options, std::size_t layers, bool remote) {
  const char* operation = "KVStore";
  if (options.model.empty()) refuse(operation, "model must name the weights, got an empty string");
  require_range(operation, "the shard count", options.shard_count, 1, 1 << 20);
  require_range(operation, "the shard index", options.shard_index, 0, options.shard_count - 1);
  require_range(operation, "page_tokens", options.page_tokens, 1, 1 << 20);
  require_range(operation, "chunk_tokens", options.chunk_tokens, 1, 1 << 20);
  options.groups = checked_groups(options, layers);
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

/// The chunks that one pass may have.
std::int64_t most_chunks(std::span<const Series> series, std::int64_t capacity,
                         Direction direction) {
  std::int64_t most = 0;
  for (const Series& one : series) {
    const std::int64_t fitting = capacity / one.format.smallest;
    if (direction == Direction::save) {
      most = std::max(most, fitting);
    } else {
      most += one.reach == 0 ? fitting : std::min(fitting, one.reach);
    }
  }
  return most;
}

}  // namespace

Store::Store(const Pages& pages, KVStoreOptions options, const Hardware& hardware,
             const std::shared_ptr<RemoteQueue>& remote) try
    : options_(checked(std::move(options), pages.size(), remote != nullptr)),
      layout_("KVStore", pages, 1, options_.pack),
      groups_("KVStore", pages, options_),
      series_(groups_.describe(options_.seal)),
      secrets_(options_, options_.disk || remote || options_.cache),
      keys_(options_, layout_),
      backend_(hardware.open_backend(layout_.device)),
      device_name_(hardware.device_name.empty() ? to_string(layout_.device) : hardware.device_name),
      slice_chunks_(
          std::max(kLeastSliceChunks, hardware.slice_bytes / groups_.combined().chunk_raw_bytes)),
      scheduler_(options_) {
  open_cache(hardware, remote);
  if (hardware.make_mover) make_movers(hardware, options_.disk || remote || options_.cache);
  if (observe::on() && options_.key_file)
    observe::post({observe::KeyEvent{"use", std::nullopt,
                                     record::to_hex(secrets_.ring()->id()).substr(0, 16)}});
} catch (const Error&) {
  observe::post_refusal("KVStore", nullptr, "its key file");  // A path may name a tenant.
  throw;
}

void Store::open_cache(const Hardware& hardware, const std::shared_ptr<RemoteQueue>& remote) {
  const auto pin = [this, bytes = hardware.pin_bytes](auto memory) {
    return std::make_unique<PinnedPool>(*backend_, std::move(memory), bytes);
  };
  if (!options_.cache) {
    auto own = kv::open_cache(
        own_cache_options(options_, series_, *secrets_.ring(), remote, backend_->numa_node()));
    pool_ = pin(own->memory());
    cache_ = std::move(own);
    return;
  }
  auto options = shared_cache_options(options_, series_, remote != nullptr);
  options.pin = pin;
  if (!hardware.make_mover) options.largest_chunk = 0;
  auto shared = std::make_unique<SharedCache>(std::move(options));
  shared_ = shared.get();
  cache_ = std::move(shared);
}

void Store::make_movers(const Hardware& hardware, bool tiered) {
  const Layout combined = groups_.combined();
  const auto make_mover = [&](Direction direction, bool from_tiers, bool short_loads) {
    const std::int64_t fitting =
        options_.cache ? kMostSharedChunks : most_chunks(series_, options_.capacity, direction);
    return hardware.make_mover({direction, *backend_, pool_.get(), combined, options_.timeout,
                                short_loads ? std::min(slice_chunks_, fitting) : fitting,
                                from_tiers, short_loads});
  };
  saver_.mover = make_mover(Direction::save, false, false);
  loader_.mover = make_mover(Direction::load, false, false);
  if (tiered) tier_loader_.mover = make_mover(Direction::load, true, false);
  if (options_.short_loads_pass) short_loader_.mover = make_mover(Direction::load, false, true);
}

std::shared_ptr<Prompt> Store::prompt_of(const char* operation, const record::TenantKeys& keys,
                                         std::span<const std::int32_t> tokens,
                                         const KeyScope& scope) const {
  return std::make_shared<Prompt>(
      Prompt{keys_.of(operation, keys.naming, tokens, scope), series_, scope.tenant,
             options_.seal ? keys.sealing.rbegin()->first : 0, secrets_.pseudonym(scope.tenant)});
}

record::TenantKeys Store::admit(const char* operation, const std::string& tenant) const {
  observe::admit(operation);
  try {
    return secrets_.ring()->of(operation, tenant);
  } catch (const AccessDenied&) {
    observe::post_refusal(operation, &tenant);
    throw;
  }
}

Transfer Store::save_groups(std::span<const std::int32_t> tokens, const GroupPageIds& page_ids,
                            const KeyScope& scope, Stream stream) {
  const std::int64_t begun = wall_time();
  auto tenant = admit("save", scope.tenant);
  const auto prompt = prompt_of("save", tenant, tokens, scope);
  prompt->begun = begun;
  const auto lock = enter("save");
  auto pages = groups_.to_save(page_ids, *prompt);
  // The job opens the write. A tenant's saves run one at a time, so each sees all that the earlier
  // ones have stored.
  auto body = [this, tenant = std::move(tenant), prompt, pages = std::move(pages)](Job& job) {
    // Holds this save's promise until its tier writes end, so that a stopping observer waits.
    const auto on_written = [prompt, promise = job.promise()](const char* tier, std::int64_t count,
                                                              std::int64_t bytes) {
      if (observe::on()) observe::post({observe::Written{prompt->tenant, tier, count, bytes}});
    };
    const LeaseHandle write = cache_->open_write(prompt, on_written);
    if (!write) {  // Its tenant has been dropped.
      job.mark_all_layers_queued();
      return;
    }
    try {
      saved_chunks_ +=
          run_save(context(job, saver_, tenant, *prompt, {&write, 1}), job, *write, pages);
    } catch (...) {
      late_writes_.keep(write, backend_, job.device_end());
      throw;
    }
  };
  return submit(Scheduler::Kind::save, scope.tenant, std::ssize(prompt->keys), stream,
                std::move(body));
}

TransferContext Store::context(const Job& job, SharedMover& main_mover,
                               const record::TenantKeys& keys, const Prompt& prompt,
                               std::span<const LeaseHandle> leases) {
  const PinnedPool& pool = shared_ == nullptr ? *pool_ : shared_->bind(leases);
  const auto most =
      shared_ == nullptr ? std::numeric_limits<std::int64_t>::max() : kMostSharedChunks;
  const bool overtakes = job.sliced && short_loader_.mover && &main_mover != &saver_;
  return {groups_,
          pool,
          *cache_,
          prompt.keys,
          overtakes ? short_loader_ : main_mover,
          job.sliced ? std::min(slice_chunks_, most) : most,
          {keys, options_.pack ? record::Codec::bfloat16 : record::Codec::none,
           options_.seal ? main_mover.mover->cipher() : record::Cipher::none}};
}

Hit Store::lookup(std::span<const std::int32_t> tokens, const KeyScope& scope) {
  const observe::Range range("lookup", "");
  const bool observed = observe::on();
  const auto begin = observed ? observe::Clock::now() : observe::Time();
  const auto prompt = prompt_of("lookup", admit("lookup", scope.tenant), tokens, scope);
  enter("lookup").unlock();  // The cache may wait for the network.
  Hit hit;
  hit.found_ = std::make_shared<Found>(Found{prompt, cache_->lookup(prompt)});
  const Cache::Prefix& prefix = hit.found_->prefix;
  hit.chunk_tokens_ = options_.chunk_tokens;
  hit.tokens_ = hit.shared_tokens_ = prefix.held * options_.chunk_tokens;
  if (series_.back().reach > 0) {
    hit.stops_ = std::make_shared<const std::vector<std::int64_t>>(prefix.stops);
    hit.tokens_ = prefix.stops.empty() ? 0 : prefix.stops.back() * options_.chunk_tokens;
  }
  lookup_tokens_ += std::ssize(tokens);
  hit_tokens_ += hit.tokens_;
  if (observed) {
    const observe::Interval call{{begin}, {observe::Clock::now()}};
    observe::post({observe::Lookup{scope.tenant, call, std::ssize(tokens), hit.tokens_}});
  }
  return hit;
}

std::int64_t Store::pin(std::span<const std::int32_t> tokens, Seconds time, const KeyScope& scope) {
  const auto prompt = prompt_of("pin", admit("pin", scope.tenant), tokens, scope);
  enter("pin").unlock();
  return cache_->pin(prompt, time) * options_.chunk_tokens;
}

Transfer Store::load_groups(const Hit& hit, const GroupPageIds& page_ids,
                            const LoadOptions& options) {
  const auto lock = enter("load");
  if (!hit.found_) refuse("load", "the hit has been released");
  const auto& [prompt, prefix] = *hit.found_;
  const std::int64_t start = options.start;
  const std::int64_t stop = options.stop.value_or(hit.tokens_);
  require_range("load", "stop", stop, 0, hit.tokens_);
  require_range("load", "start", start, 0, stop);
  bool pooled = stop <= prefix.pooled * options_.chunk_tokens;
  if (hit.stops_ && stop > 0) {
    const std::int64_t chunk = stop / options_.chunk_tokens;
    if (stop % options_.chunk_tokens != 0 || !std::ranges::binary_search(prefix.stops, chunk))
      refuse("load", "with a window or state, stop must be one of the hit's stops, got ", stop);
    pooled = std::ranges::binary_search(prefix.pooled_stops, chunk);
  }
  auto pages = groups_.to_load(page_ids, options, stop);

  // The reads have leases of their own, so the caller may release the hit at once.
  std::vector<LeaseHandle> reads;
  std::int64_t chunks = 0;
  for (const auto& [list, first] : pages) {
    const std::size_t series = reads.size();
    const std::int64_t count = list.chunks(groups_.series()[series].layout.chunk_pages);
    reads.push_back(cache_->open_read(*prefix.lease, series, first, first + count));
    if (!reads.back())
      refuse("load", "the hit is from another store, or from before reset or drop");
    chunks += count;
  }
  auto body = [this, &mover = pooled ? loader_ : tier_loader_,
               tenant = admit("load", prompt->tenant), prompt = prompt, reads = std::move(reads),
               pages = std::move(pages), tokens = stop - start](Job& job) {
    run_load(context(job, mover, tenant, *prompt, reads), job, reads, pages);
    if (!job.cancelled()) job.account().tokens = tokens;  // A state stands for all of them.
  };
  return submit(pooled ? Scheduler::Kind::load : Scheduler::Kind::fetch, prompt->tenant, chunks,
                options.stream, std::move(body));
}

Transfer Store::submit(Scheduler::Kind kind, const std::string& tenant, std::int64_t chunks,
                       Stream stream, Job::Body body) {
  const char* operation = kind == Scheduler::Kind::save ? "save" : "load";
  if (!saver_.mover) refuse(operation, "this store can only look up");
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
  Layout layout("rebind", pages, 1, options_.pack);
  layout_.check_matches("rebind", layout);
  Groups groups("rebind", pages, options_);
  settle("rebind", false);
  require_open("rebind");
  layout_ = std::move(layout);
  groups_ = std::move(groups);
  pages_in_place_ = std::move(in_place);
}

void Store::reset() {
  const auto lock = enter("reset");
  settle("reset", true);  // The tiers' writes read the pool.
  late_writes_.finish("reset", options_.timeout);
  require_open("reset");
  scheduler_.take_failure();
  saved_chunks_ = lookup_tokens_ = hit_tokens_ = 0;
  if (observe::on()) observe::post({observe::Reset{}});
  cache_->clear("reset");
  secrets_.reload("reset");
}

// It holds no lock, so that other tenants go on.
Erasures Store::drop(const std::string& tenant, bool unattributed) {
  observe::admit("drop");
  enter("drop").unlock();
  scheduler_.finish_all("drop");
  auto all = cache_->drop({secrets_.pseudonym(tenant), unattributed});
  audit_drop(tenant, all);
  if (const auto shortfall = shortfall_of(all, "the argument unattributed"); !shortfall.empty())
    throw Error(concat("drop: some of the tenant's KV may stay: ", shortfall));
  return all;
}

KVStoreStats Store::stats() {
  auto lock = enter("stats");
  SharedCache::State state;
  if (shared_ == nullptr) {
    state = {.pinned = pool_->pinned(), .capacity = options_.capacity, .stats = cache_->stats()};
  } else {
    lock.unlock();  // No other call waits for the server's answer.
    state = shared_->state();
    lock.lock();
  }
  const auto& [counts, tiers] = state.stats;
  std::int64_t staging_bytes = 0;
  for (const SharedMover* shared : {&saver_, &loader_, &tier_loader_, &short_loader_})
    staging_bytes += shared->mover ? shared->mover->staging_bytes() : 0;
  KVStoreStats stats{.pool_bytes = state.capacity,
                     .raw_bytes = counts.raw_bytes,
                     .stored_bytes = counts.stored_bytes,
                     .staging_bytes = staging_bytes,
                     .chunks = counts.chunks,
                     .leased_chunks = counts.leased,
                     .saved_chunks = saved_chunks_,
                     .skipped_chunks = counts.refused,
                     .evicted_chunks = counts.evicted,
                     .lookup_tokens = lookup_tokens_,
                     .hit_tokens = hit_tokens_,
                     .pinned = state.pinned};
  if (shared_ != nullptr) stats.connected = state.connected;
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
