#include "kv/cache/cache.hpp"

#include <atomic>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "kv/cache/match.hpp"

namespace tokenferry::kv {
namespace {

/// What each lease id stands for. Handles share the table, since they may outlive the cache.
class Leases : public std::enable_shared_from_this<Leases> {
 public:
  struct Entry {
    std::shared_ptr<const Match> lookup{};
    std::shared_ptr<Cursor> cursor{};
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

class LocalCache final : public OwnCache {
 public:
  explicit LocalCache(const CacheOptions& options)
      : quotas_(options.quotas), pool_(options), tiers_(options) {
    make_index();
  }

  std::shared_ptr<const device::SharedMemory> memory() override { return pool_.memory; }

  Prefix lookup(std::shared_ptr<const Prompt> prompt) override {
    const auto found = std::make_shared<const Match>(access(std::move(prompt)));
    Prefix prefix = found->prefix();
    prefix.lease = leases_->add({.lookup = found});
    return prefix;
  }

  LeaseHandle open_read(LeaseId lookup, std::size_t series, std::int64_t first,
                        std::int64_t end) override {
    const auto found = leases_->find(lookup).lookup;
    if (!found || found->access().index != index()) return nullptr;
    return leases_->add({.cursor = found->read(series, first, end)});
  }

  LeaseHandle open_write(std::shared_ptr<const Prompt> prompt, OnWritten on_written) override {
    return leases_->add(
        {.cursor = make_prompt_write(access(std::move(prompt)), std::move(on_written))});
  }

  std::optional<Step> next(LeaseId lease, Seconds patience) override {
    return cursor(lease)->next(patience);
  }
  bool arrived(LeaseId lease, std::size_t layer, Seconds patience) override {
    return cursor(lease)->arrived(layer, patience);
  }
  std::vector<Extent> allocate(LeaseId lease, std::int64_t first,
                               std::span<const std::uint32_t> sizes) override {
    return cursor(lease)->room().allocate(first, sizes);
  }
  void shrink(LeaseId lease, std::int64_t end) override { cursor(lease)->room().shrink(end); }
  Outcome finish(LeaseId lease, std::span<const std::int64_t> failed) override {
    return cursor(lease)->finish(failed);
  }

  bool flush(const char* operation) override { return tiers_.flush(operation); }

  void clear(const char* operation) override {
    make_index();
    tiers_.clear(operation);
  }

  void close(const char* operation) override {
    tiers_.close(operation);
    make_index();
    pool_.memory.reset();
  }

  Stats stats() override { return {index()->counts(), tiers_.stats()}; }
  std::int64_t losses() override { return tiers_.losses(); }

  std::map<std::string, Usages> census() override {
    std::map<std::string, Usages> all{{"pool", index()->census()}};
    for (const Level& level : tiers_.levels) all[level.tier->traits.name] = level.tier->census();
    return all;
  }

 private:
  void make_index() {
    const std::scoped_lock lock(mutex_);
    index_ = std::make_shared<Index>(pool_.capacity);
    for (const auto& [tenant, bytes] : quotas_) shares_[tenant] = index_->make_share(bytes);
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
    Pool& pool = prompt->pool ? *prompt->pool : pool_;
    return {pool, tiers_, index_, share == shares_.end() ? nullptr : share->second,
            std::move(prompt)};
  }

  std::shared_ptr<Cursor> cursor(LeaseId lease) {
    auto found = leases_->find(lease).cursor;
    if (!found) refuse("cache", "the lease must be a read's or a write's, got ", lease);
    return found;
  }

  std::map<std::string, std::int64_t> quotas_;
  Pool pool_;
  Tiers tiers_;       // After the pool, which its writes read.
  std::mutex mutex_;  // For the next two.
  std::shared_ptr<Index> index_;
  std::map<std::string, Index::Share*> shares_;
  std::shared_ptr<Leases> leases_ = std::make_shared<Leases>();
};

}  // namespace

std::unique_ptr<OwnCache> open_cache(const CacheOptions& options) {
  return std::make_unique<LocalCache>(options);
}

}  // namespace tokenferry::kv
