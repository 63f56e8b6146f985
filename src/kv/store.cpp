#include "kv/store.hpp"

#include <algorithm>
#include <iterator>
#include <limits>
#include <utility>

#include "core/check.hpp"
#include "observe/hooks.hpp"

namespace tokenferry::kv {
namespace {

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
      pool_(std::make_unique<Pool>(*backend_, layout_, options_.capacity, tiered(options_),
                                   hardware.pin_bytes)),
      tiers_(options_, layout_, ring_) {
  const auto make_mover = [&](Direction direction, bool from_tiers = false) {
    return hardware.make_mover(
        {direction, *backend_, *pool_, layout_, options_.timeout, 0, from_tiers});
  };
  saver_ = make_mover(Direction::save);
  loader_ = make_mover(Direction::load);
  if (!tiers_.empty()) fetcher_ = make_mover(Direction::load, true);
  make_index();
  for (const auto& [tenant, quota] : options_.quotas) {
    if (quota.rate) throttles_.try_emplace(tenant, *quota.rate);
  }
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
  PageList pages{select_pages("save", page_ids, 0, std::ssize(*keys) * options_.chunk_tokens)};
  return submit(
      "save", scope.tenant, saves_, stream,
      [this, tenant = std::move(tenant), keys = std::move(keys), pages = std::move(pages)](
          Job& job) { saved_chunks_ += run_save(depot(job, *saver_, tenant), job, keys, pages); });
}

Depot Store::depot(Job& job, Mover& mover, const record::TenantKeys& keys) {
  const auto share = shares_.find(job.account().tenant);
  return {layout_,
          *pool_,
          *index_,
          share == shares_.end() ? nullptr : share->second,
          tiers_,
          mover,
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
  // The job shares what was found, so the caller may release the hit at once.
  return submit("load", hit.tenant_, pooled ? loads_ : fetches_, options.stream,
                [this, &mover = pooled ? *loader_ : *fetcher_, tenant = admit("load", hit.tenant_),
                 found = hit.found_, first = start / options_.chunk_tokens,
                 pages = std::move(pages)](Job& job) {
                  run_load(depot(job, mover, tenant), job, *found, first, pages);
                });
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

Transfer Store::submit(const char* operation, const std::string& tenant, Lane& lane, Stream stream,
                       Job::Body body) {
  auto job =
      std::make_shared<Job>(backend_, layout_.layers.size(), stream, options_.timeout,
                            observe::Transfer{operation, tenant, device_name_}, std::move(body));
  const auto throttle = throttles_.find(tenant);
  throttle == throttles_.end() ? lane.submit(job) : throttle->second.submit(lane, job);
  return Transfer(std::move(job));
}

bool Store::flush() {
  enter("flush").unlock();
  for (auto& [tenant, throttle] : throttles_) throttle.drain("flush", options_.timeout, false);
  if (const auto failure = saves_.drain("flush", options_.timeout)) std::rethrow_exception(failure);
  return tiers_.flush("flush");
}

void Store::rebind(const Pages& pages) {
  const auto lock = enter("rebind");
  Layout layout("rebind", pages, layout_.chunk_pages, options_.pack);
  layout_.check_matches("rebind", layout);
  drain("rebind");
  layout_ = std::move(layout);
}

void Store::reset() {
  const auto lock = enter("reset");
  drain("reset");
  tiers_.flush("reset");  // Their writes read the pool.
  make_index();
  saved_chunks_ = lookup_tokens_ = hit_tokens_ = 0;
  if (observe::on()) observe::post({observe::Reset{}});
  tiers_.clear("reset");
}

KVStoreStats Store::stats() {
  const auto lock = enter("stats");
  const auto counts = index_->counts();
  KVStoreStats stats{.pool_bytes = pool_->bytes(),
                     .raw_bytes = counts.chunks * layout_.chunk_raw_bytes,
                     .stored_bytes = counts.stored_bytes,
                     .staging_bytes = saver_->staging_bytes() + loader_->staging_bytes() +
                                      (fetcher_ ? fetcher_->staging_bytes() : 0),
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

void Store::close() {
  const std::scoped_lock lock(mutex_);
  const auto failure = drain("close");
  tiers_.close("close");
  saver_.reset();
  loader_.reset();
  fetcher_.reset();
  index_.reset();
  pool_.reset();
  if (failure) std::rethrow_exception(failure);
}

std::unique_lock<std::mutex> Store::enter(const char* operation) {
  std::unique_lock lock(mutex_);
  if (!pool_) refuse(operation, "the store is closed");
  return lock;
}

/// Returns a failed save, which nobody may have waited for. A load's caller sees its own.
std::exception_ptr Store::drain(const char* operation) {
  for (auto& [tenant, throttle] : throttles_) throttle.drain(operation, options_.timeout, true);
  loads_.drain(operation, options_.timeout);
  fetches_.drain(operation, options_.timeout);
  return saves_.drain(operation, options_.timeout);
}

}  // namespace tokenferry::kv
