#include "kv/cache/cache.hpp"

#include <atomic>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <utility>

#include "core/interrupt.hpp"
#include "kv/cache/fences.hpp"
#include "kv/cache/match.hpp"

namespace tokenferry::kv {
namespace {

/// Of the pool at a time, while no other call can use the index.
constexpr std::int64_t kWipedBytes = 256 << 10;

/// What each lease id stands for. Handles share the table, since they may outlive the cache.
class Leases : public std::enable_shared_from_this<Leases> {
 public:
  struct Entry {
    std::shared_ptr<const Fences::Permit> permit{};  // A cursor's, which it outlasts.
    std::shared_ptr<const Match> lookup{};
    std::shared_ptr<Cursor> cursor{};
    bool writes = false;
  };

  LeaseHandle add(Entry entry) {
    static std::atomic<LeaseId> newest = 0;  // So that no cache takes another's id for its own.
    const LeaseHandle handle(new LeaseId(++newest), [self = shared_from_this()](const LeaseId* id) {
      self->extract(*id);  // The entry ends outside the lock, since that may wait.
      delete id;
    });
    const std::scoped_lock lock(mutex_);
    entries_.emplace(*handle, std::move(entry));
    return handle;
  }

  /// Empty for an unknown id.
  Entry find(LeaseId id) {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(id);
    return found == entries_.end() ? Entry{} : found->second;
  }

  /// Lets go of what a tenant's lookups have found.
  void end_lookups(Pseudonym tenant) {
    std::vector<std::shared_ptr<const Match>> ended;
    const std::scoped_lock lock(mutex_);
    for (auto& [id, entry] : entries_) {
      if (!entry.lookup || entry.lookup->access().prompt->pseudonym != tenant) continue;
      if (!entry.lookup->access().prompt->keys.empty()) ended.push_back(std::move(entry.lookup));
    }
  }

 private:
  std::unordered_map<LeaseId, Entry>::node_type extract(LeaseId id) {
    const std::scoped_lock lock(mutex_);
    return entries_.extract(id);
  }

  std::mutex mutex_;
  std::unordered_map<LeaseId, Entry> entries_;
};

void check_prompt(const Prompt& prompt) {
  require_range<std::size_t>("cache", "the number of series", prompt.series.size(), 1,
                             Series::kMost);
  bool loose = false;
  for (const Series& series : prompt.series) {
    require_range("cache", "a series' reach", series.reach, loose ? 1 : 0, std::int64_t{1} << 40);
    loose = series.reach > 0;
    std::int64_t least = 0;
    for (const std::int64_t chunk : series.given) {
      require_range("cache", "a given chunk", chunk, least, std::ssize(prompt.keys) - 1);
      least = chunk + 1;
    }
  }
}

std::shared_ptr<const Prompt> without_chunks(Prompt prompt) {
  prompt.keys.clear();
  prompt.names.clear();
  for (Series& series : prompt.series) series.given.clear();
  return std::make_shared<const Prompt>(std::move(prompt));
}

class LocalCache final : public OwnCache {
 public:
  explicit LocalCache(const CacheOptions& options)
      : quotas_(options.quotas),
        reserved_(options.reserved),
        drop_patience_(options.drop_patience.value_or(options.timeout)),
        pool_(options),
        tiers_(options) {
    make_index();
  }

  std::shared_ptr<const device::SharedMemory> memory() override { return pool_.memory; }

  Prefix lookup(std::shared_ptr<const Prompt> prompt) override {
    const auto permit = fences_.permit(prompt->pseudonym);
    if (!permit) prompt = without_chunks(*prompt);
    const auto found = std::make_shared<const Match>(access(std::move(prompt)));
    Prefix prefix = found->prefix();
    prefix.lease = leases_->add({.lookup = found});
    return prefix;
  }

  LeaseHandle open_read(LeaseId lookup, std::size_t series, std::int64_t first,
                        std::int64_t end) override {
    const auto found = leases_->find(lookup).lookup;
    if (!found || found->access().index != index()) return nullptr;
    auto permit = fences_.permit(found->access().prompt->pseudonym);
    // A whole drop may have run since the lookup was found.
    if ((!permit && first < end) || !leases_->find(lookup).lookup) return nullptr;
    return leases_->add({.permit = std::move(permit), .cursor = found->read(series, first, end)});
  }

  LeaseHandle open_write(std::shared_ptr<const Prompt> prompt, OnWritten on_written) override {
    auto permit = fences_.permit(prompt->pseudonym, prompt->begun);
    if (!permit) return nullptr;
    return leases_->add(
        {.permit = std::move(permit),
         .cursor = make_prompt_write(access(std::move(prompt)), std::move(on_written)),
         .writes = true});
  }

  std::int64_t pin(std::shared_ptr<const Prompt> prompt, Seconds time) override {
    check_pin_time(time);
    const auto permit = fences_.permit(prompt->pseudonym);
    const PromptAccess own = access(std::move(prompt));
    return permit ? own.index->pin(*own.prompt, own.share, time) : 0;
  }

  Erasures drop(const DropOrder& order) override {
    Fences::Fence fence(fences_, order.tenant);
    bool whole = fence.drain(Deadline(drop_patience_));
    leases_->end_lookups(order.tenant);
    Erasures all = tiers_.drop(order);  // Behind their writes, which lease chunks of the pool.
    const Deadline deadline(whole ? drop_patience_ : Seconds(0));
    while (!index()->drop_tenant(order, all["pool"]).empty()) {
      whole = whole && !deadline.passed();
      if (!whole) break;
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      InterruptScope::check();
    }
    wipe_free_room();
    if (!wipe_spares() || !whole) {
      all["pool"].failure = concat("a transfer did not end in ", drop_patience_.count(),
                                   " s, and its room is not wiped");
    }
    return all;
  }

  std::optional<Step> next(LeaseId lease, Seconds patience) override {
    const auto entry = transfer(lease);
    return entry.writes && entry.permit->fenced ? Step{} : entry.cursor->next(patience);
  }
  bool arrived(LeaseId lease, std::size_t layer, Seconds patience) override {
    return transfer(lease).cursor->arrived(layer, patience);
  }
  std::vector<Extent> allocate(LeaseId lease, std::int64_t first,
                               std::span<const std::uint32_t> sizes) override {
    return transfer(lease).cursor->room().allocate(first, sizes);
  }
  void shrink(LeaseId lease, std::int64_t end) override {
    transfer(lease).cursor->room().shrink(end);
  }
  Outcome finish(LeaseId lease, std::span<const std::int64_t> failed) override {
    return transfer(lease).cursor->finish(failed);
  }

  bool flush(const char* operation) override { return tiers_.flush(operation); }

  void clear(const char* operation) override {
    make_index();
    tiers_.clear(operation);
  }

  void close(const char* operation) override {
    tiers_.close(operation);
    make_index();
    const std::scoped_lock lock(mutex_);
    pool_.memory.reset();
  }

  Stats stats() override { return {index()->counts(), tiers_.stats()}; }
  std::int64_t losses() override { return tiers_.losses(); }

  std::map<std::string, Usages> inventory() override {
    std::map<std::string, Usages> all{{"pool", index()->inventory()}};
    for (const Level& level : tiers_.levels) all[level.tier->traits.name] = level.tier->inventory();
    return all;
  }

 private:
  void make_index() {
    const std::scoped_lock lock(mutex_);
    index_ = std::make_shared<Index>(pool_.capacity);
    for (const auto& [tenant, bytes] : quotas_) {
      if (!reserved_.contains(tenant)) shares_[tenant] = index_->make_share(bytes);
    }
    for (const auto& [tenant, bytes] : reserved_) {
      const auto quota = quotas_.find(tenant);
      shares_[tenant] =
          index_->make_share(quota == quotas_.end() ? INT64_MAX : quota->second, bytes);
    }
  }

  /// Evicted chunks have left their bytes there too, so all of it is wiped.
  void wipe_free_room() {
    for (std::optional<std::int64_t> offset = 0; offset; std::this_thread::yield()) {
      InterruptScope::check();
      const std::scoped_lock lock(mutex_);  // So that `clear` gives nobody the same room.
      if (!pool_.memory) return;
      offset = index_->visit_free(*offset, kWipedBytes, [this](Extent gap) {
        std::memset(pool_.at(gap.offset), 0, gap.bytes);
      });
    }
  }

  /// False if a transfer keeps one of them.
  bool wipe_spares() {
    std::unique_lock lock(mutex_);
    std::vector pools{std::shared_ptr<Pool>(std::shared_ptr<Pool>(), &pool_)};
    for (const auto& client : client_pools_) pools.push_back(client.lock());
    const auto memory = pool_.memory;  // `close` may come meanwhile.
    lock.unlock();
    bool whole = true;
    for (const auto& pool : pools) {
      if (!pool || !memory || pool->spare_bytes == 0 || tiers_.levels.empty()) continue;
      for (int number = 0; number <= Pool::kWriteSpare; ++number) {
        const FairLock::Request turn(pool->spare_locks[number]);
        const bool granted = turn.granted(drop_patience_);
        const auto [offset, bytes] = pool->spare(number);
        if (granted) std::memset(pool->own ? pool->at(offset) : memory->data() + offset, 0, bytes);
        whole = whole && granted;
      }
    }
    return whole;
  }

  std::shared_ptr<Index> index() {
    const std::scoped_lock lock(mutex_);
    return index_;
  }

  PromptAccess access(std::shared_ptr<const Prompt> prompt) {
    check_prompt(*prompt);
    for (const Series& series : prompt->series) {
      if (!tiers_.levels.empty() && !prompt->pool)
        require_range("cache", "a chunk's size", series.format.largest, 1, pool_.spare_bytes);
    }
    const std::scoped_lock lock(mutex_);
    const auto share = shares_.find(prompt->tenant);
    if (prompt->pool && client_pools_.insert(prompt->pool).second)
      std::erase_if(client_pools_, [](const auto& client) { return client.expired(); });
    Pool& pool = prompt->pool ? *prompt->pool : pool_;
    return {pool, tiers_, index_, share == shares_.end() ? nullptr : share->second,
            std::move(prompt)};
  }

  Leases::Entry transfer(LeaseId lease) {
    auto found = leases_->find(lease);
    if (!found.cursor) refuse("cache", "the lease must be a read's or a write's, got ", lease);
    if (found.permit && found.permit->revoked && !found.writes)
      throw Error("load: its tenant has been dropped");
    return found;
  }

  std::map<std::string, std::int64_t> quotas_;
  std::map<std::string, std::int64_t> reserved_;
  Seconds drop_patience_;
  Fences fences_;
  Pool pool_;
  Tiers tiers_;       // After the pool, which its writes read.
  std::mutex mutex_;  // For the next three.
  std::shared_ptr<Index> index_;
  std::map<std::string, Index::Share*> shares_;
  std::set<std::weak_ptr<Pool>, std::owner_less<>> client_pools_;
  std::shared_ptr<Leases> leases_ = std::make_shared<Leases>();
};

}  // namespace

void check_reserved(const char* operation, const CacheOptions& options) {
  std::int64_t left = options.capacity;
  for (const auto& [tenant, bytes] : options.reserved) {
    require_range(operation, "a quota's reserved bytes", bytes, 0, INT64_MAX);
    const auto quota = options.quotas.find(tenant);
    if (quota != options.quotas.end() && bytes > quota->second) {
      refuse(operation, "a tenant's reserved bytes must not exceed its quota of ", quota->second,
             ", got ", bytes);
    }
    if (bytes > left) {
      refuse(operation, "the quotas' reserved bytes must together fit the pool of ",
             options.capacity, " bytes, but exceed it by at least ", bytes - left);
    }
    left -= bytes;
  }
}

void check_pin_time(Seconds time) {
  if (time > Seconds::zero() && time.count() <= Cache::kLongestPin.count()) return;
  refuse("pin", "seconds must be above 0 and at most ", Cache::kLongestPin.count(), ", got ",
         time.count());
}

std::unique_ptr<OwnCache> open_cache(const CacheOptions& options) {
  return std::make_unique<LocalCache>(options);
}

}  // namespace tokenferry::kv
