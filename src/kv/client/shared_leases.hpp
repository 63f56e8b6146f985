#pragma once

#include <unordered_map>
#include <utility>

#include "kv/client/shared_cache.hpp"

// What stands behind the lease ids of a `SharedCache`.
namespace tokenferry::kv {

/// A session with one server. Transfers keep it until the device has left their room.
struct SharedCache::Joined {
  Connection connection;
  std::unique_ptr<PinnedPool> pool{};
  std::int64_t memory_bytes = 0;
  std::atomic<std::int64_t> reported_losses = 0;  ///< Of its tiers.
};

struct SharedCache::Entry {
  enum class Kind : std::uint8_t { lookup, read, write };

  [[nodiscard]] protocol::TransferBounds bounds() const {
    return {*prompt, kind == Kind::read ? std::optional(series) : std::nullopt, first, end,
            bound->memory_bytes};
  }
  /// Checks a step. A read must get each chunk once, and end after its one last step.
  void accept(const Step& step) {
    bounds().check(step);
    if (kind == Kind::write || step.kind == Step::Kind::check) return;
    given.resize(end - first);
    bool sound = last_given == (step.kind == Step::Kind::end);
    for (auto chunk = step.first; chunk < step.end; ++chunk) {
      const auto own = (step.chunks.empty() ? chunk : step.chunks[chunk - step.first]) - first;
      sound = sound && !given[own];
      given[own] = true;
    }
    if (!sound || (step.kind == Step::Kind::last && std::ranges::count(given, false) > 0))
      throw Disconnected("the server gave a read's chunks twice, or not at all");
    last_given = last_given || step.kind == Step::Kind::last;
  }
  /// Null once a call has failed.
  [[nodiscard]] Joined* server() const { return failed ? nullptr : bound.get(); }

  Kind kind;
  std::shared_ptr<const Prompt> prompt;
  std::uint64_t salt = 0;
  /// Only a transfer that runs keeps a pool, so that a dead server's memory is soon free.
  std::weak_ptr<Joined> origin{};
  std::shared_ptr<Joined> bound{};
  LeaseHandle lookup{};  ///< Of a read, until the server has opened it.
  std::size_t series = 0;
  std::int64_t first = 0;
  std::int64_t end = 0;
  bool known = false;  ///< Whether the server may hold the lease.
  bool failed = false;
  std::vector<bool> given{};
  bool last_given = false;
  bool blank_given = false;
};

/// Handles share the table, since they may outlive the cache.
class SharedCache::Entries : public std::enable_shared_from_this<Entries> {
 public:
  explicit Entries(std::shared_ptr<Releases> releases) : releases_(std::move(releases)) {}

  LeaseHandle add(std::shared_ptr<Entry> entry) {
    LeaseHandle handle(new LeaseId(new_id()), [self = shared_from_this()](const LeaseId* id) {
      const auto ended = self->extract(*id);
      if (ended->known && !ended->origin.expired()) self->releases_->add(*id);
      delete id;
    });
    const std::scoped_lock lock(mutex_);
    entries_.emplace(*handle, std::pair(std::move(entry), handle));
    return handle;
  }

  /// Null for an unknown id.
  std::pair<std::shared_ptr<Entry>, LeaseHandle> find(LeaseId id) {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(id);
    if (found == entries_.end()) return {};
    return {found->second.first, found->second.second.lock()};
  }

 private:
  /// No cache in this process has a negative id, so neither kind takes the other's for its own.
  static LeaseId new_id() {
    static std::atomic<LeaseId> newest = 0;
    return --newest;
  }

  std::shared_ptr<Entry> extract(LeaseId id) {
    const std::scoped_lock lock(mutex_);
    return entries_.extract(id).mapped().first;
  }

  std::shared_ptr<Releases> releases_;
  std::mutex mutex_;
  std::unordered_map<LeaseId, std::pair<std::shared_ptr<Entry>, std::weak_ptr<const LeaseId>>>
      entries_;
};

}  // namespace tokenferry::kv
