#include "kv/store.hpp"

#include <algorithm>
#include <iterator>
#include <limits>
#include <utility>

#include "core/check.hpp"
#include "observe/hooks.hpp"

namespace tokenferry::kv {
namespace {

constexpr std::int64_t kLeastSliceChunks = 4;  // Few enough for a one-chunk load to wait for.

bool tiered(const KVStoreOptions& options) { return options.disk || options.remote; }

KVStoreOptions checked(KVStoreOptions options) {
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
  if (tiered(options) && options.seal && !options.key_file) {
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

record::KeyRing ring_for(const KVStoreOptions& options) {
  if (!options.key_file)
    return tiered(options) ? record::KeyRing::blank() : record::KeyRing::random();
  auto ring = record::KeyRing::read("KVStore", *options.key_file);
  if (ring.role() == KeyRole::auditor) {
    throw AccessDenied(
        concat("KVStore: key_file ", *options.key_file, " is an auditor's, which opens no KV"));
  }
  return ring;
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

Store::Store(const Pages& pages, KVStoreOptions options, const Hardware& hardware)
    : options_(checked(std::move(options))),
      layout_("KVStore", pages, options_.chunk_tokens / options_.page_tokens, options_.pack),
      ring_(ring_for(options_)),
      keys_(options_, layout_),
      backend_(hardware.open_backend(layout_.device)),
      device_name_(hardware.device_name.empty() ? to_string(layout_.device) : hardware.device_name),
      slice_chunks_(std::max(kLeastSliceChunks, hardware.slice_bytes / layout_.chunk_raw_bytes)),
      pool_(std::make_unique<Pool>(*backend_, layout_, options_.capacity, tiered(options_),
                                   hardware.pin_bytes)),
      tiers_(options_, layout_, ring_),
      scheduler_(options_) {
  const auto make_mover = [&](Direction direction, std::int64_t most_chunks, bool from_tiers) {
    return hardware.make_mover(
        {direction, *backend_, *pool_, layout_, options_.timeout, most_chunks, from_tiers});
  };
  saver_.mover = make_mover(Direction::save, 0, false);
  loader_.mover = make_mover(Direction::load, 0, false);
  if (!tiers_.empty()) fetcher_.mover = make_mover(Direction::load, 0, true);
  if (options_.short_loads_pass)
    short_loader_.mover = make_mover(Direction::load, slice_chunks_, false);
  make_index();
  if (observe::on() && options_.key_file)
    observe::post(
        {observe::KeyEvent{"use", std::nullopt, record::to_hex(ring_.id()).substr(0, 16)}});
}

void Store::make_index() {
  index_ = std::make_shared<Index>(pool_->bytes());
  for (const auto& [tenant, quota] : options_.quotas) {
    if (quota.pool) shares_[tenant] = index_->make_share(*quota.pool);
  }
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
  auto keys =
      std::make_shared<const std::vector<Key>>(keys_.of("save", tenant.naming, tokens, scope));
  const auto lock = enter("save");
  const std::int64_t chunks = std::ssize(*keys);
  PageList pages{select_pages("save", page_ids, 0, chunks * options_.chunk_tokens)};
  return submit(
      Scheduler::Kind::save, scope.tenant, chunks, stream,
      [this, tenant = std::move(tenant), keys = std::move(keys), pages = std::move(pages)](
          Job& job) { saved_chunks_ += run_save(depot(job, saver_, tenant), job, keys, pages); });
}

Depot Store::depot(Job& job, SharedMover& main_mover, const record::TenantKeys& keys) {
  const auto share = shares_.find(job.account().tenant);
  const bool passes = job.sliced && short_loader_.mover && &main_mover != &saver_;
  return {layout_,
          *pool_,
          *index_,
          share == shares_.end() ? nullptr : share->second,
          tiers_,
          spares_,
          passes ? short_loader_ : main_mover,
          job.sliced ? slice_chunks_ : std::numeric_limits<std::int64_t>::max(),
          {keys, options_.pack ? record::Codec::bfloat16 : record::Codec::none,
           options_.seal ? record::Cipher::chacha20_poly1305 : record::Cipher::none},
          options_.page_tokens};
}

Hit Store::lookup(std::span<const std::int32_t> tokens, const KeyScope& scope) {
  const observe::Range range("lookup", "");
  const bool observed = observe::on();
  const auto begin = observed ? observe::Clock::now() : observe::Time();
  auto found = std::make_shared<Found>();
  found->keys = keys_.of("lookup", admit("lookup", scope.tenant).naming, tokens, scope);
  {
    const auto lock = enter("lookup");
    found->pooled = index_->find(found->keys, Use::lookup);
  }
  // Without the lock, since this may wait for the network.
  found->below = tiers_.find(found->keys, found->pooled->size());
  Hit hit;
  hit.tenant_ = scope.tenant;
  hit.tokens_ = found->below.end * options_.chunk_tokens;
  hit.found_ = std::move(found);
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
  if (!hit.found_->pooled->from(*index_))
    refuse("load", "the hit is from another store, or from before reset");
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

  const bool pooled = stop <= hit.found_->pooled->size() * options_.chunk_tokens;
  const std::int64_t chunks = pages.chunks(layout_.chunk_pages);
  // The job shares what was found, so the caller may release the hit at once.
  return submit(
      pooled ? Scheduler::Kind::load : Scheduler::Kind::fetch, hit.tenant_, chunks, options.stream,
      [this, &mover = pooled ? loader_ : fetcher_, tenant = admit("load", hit.tenant_),
       found = hit.found_, first = start / options_.chunk_tokens, pages = std::move(pages)](
          Job& job) { run_load(depot(job, mover, tenant), job, *found, first, pages); });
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
  scheduler_.submit(kind, chunks, job);
  return Transfer(std::move(job));
}

bool Store::flush() {
  enter("flush").unlock();
  scheduler_.finish_saves("flush");
  if (const auto failure = scheduler_.take_failure()) std::rethrow_exception(failure);
  return tiers_.flush("flush");
}

void Store::rebind(const Pages& pages) {
  const auto lock = enter("rebind");
  Layout layout("rebind", pages, layout_.chunk_pages, options_.pack);
  layout_.check_matches("rebind", layout);
  settle("rebind", false);
  require_open("rebind");
  layout_ = std::move(layout);
}

void Store::reset() {
  const auto lock = enter("reset");
  settle("reset", true);  // The tiers' writes read the pool.
  require_open("reset");
  scheduler_.take_failure();
  make_index();
  saved_chunks_ = lookup_tokens_ = hit_tokens_ = 0;
  if (observe::on()) observe::post({observe::Reset{}});
  tiers_.clear("reset");
}

KVStoreStats Store::stats() {
  const auto lock = enter("stats");
  const auto counts = index_->counts();
  std::int64_t staging_bytes = 0;
  for (const SharedMover* shared : {&saver_, &loader_, &fetcher_, &short_loader_})
    staging_bytes += shared->mover ? shared->mover->staging_bytes() : 0;
  KVStoreStats stats{.pool_bytes = pool_->bytes(),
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
  tiers_.add_to(stats);
  return stats;
}

// After an interrupt in either wait, another call goes on from there.
void Store::close() {
  const std::scoped_lock lock(mutex_);
  settle("close", false);
  closed_ = true;
  tiers_.close("close");
  for (SharedMover* shared : {&saver_, &loader_, &fetcher_, &short_loader_}) shared->mover.reset();
  index_.reset();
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
    if (with_tiers) tiers_.flush(operation);
  }
}

}  // namespace tokenferry::kv
