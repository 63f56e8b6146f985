#include "kv/tiers/tiers.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "kv/tiers/disk.hpp"
#include "kv/tiers/remote.hpp"
#include "observe/hooks.hpp"

namespace tokenferry::kv {
namespace {

constexpr int kDiskReaders = 8;  // Reads of a megabyte fill an NVMe drive at this depth.

bool idle(Level& level) { return level.writer.done(level.writer.newest()); }

/// Whether `action` ran without a fault.
template <class Action>
bool tallied(Level& level, const Action& action) {
  try {
    action();
    return true;
  } catch (const std::exception& error) {
    level.tally.fault(error.what());
    return false;
  }
}

}  // namespace

void Holdings::drop(const std::vector<std::int64_t>& chunks) const {
  for (const Source& source : sources) {
    const std::span own(std::ranges::lower_bound(chunks, source.first),
                        std::ranges::lower_bound(chunks, source.holding->end()));
    if (own.empty()) continue;
    source.level->tally.fault(concat(own.size(), " chunks were unreadable or damaged"));
    tallied(*source.level, [&] { source.holding->drop(own); });
  }
}

Tiers::Writing::Writing(Tiers& tiers, std::shared_ptr<const std::vector<Key>> keys,
                        std::string tenant, observe::Promise promise)
    : tiers_(tiers),
      keys_(std::move(keys)),
      tenant_(std::move(tenant)),
      promise_(std::move(promise)),
      held_(std::make_shared<std::vector<std::optional<std::int64_t>>>(tiers.levels_.size())),
      tasks_(tiers.levels_.size()) {}

void Tiers::Writing::add(const Pooled& source) {
  if (tiers_.remote_ && idle(*tiers_.remote_)) tiers_.held_up_ = 0;
  for (std::size_t i = 0; i < held_->size() && !keys_->empty(); ++i) {
    Level& level = *tiers_.levels_[i];
    Pooled own = source;
    own.shed = [&level, before = level.sheddings.load()] { return level.sheddings != before; };
    tasks_[i] = level.writer.submit([&level, &losses = tiers_.losses_, keys = keys_, all = held_, i,
                                     own, tenant = tenant_, promise = promise_] {
      auto& held = (*all)[i];
      const std::int64_t earlier = level.tally.written;
      if (held.value_or(own.first) >= own.first && !own.shed())
        tallied(level, [&] { level.tier->write(*keys, own, held); });
      held = held.value_or(-1);
      if (observe::on() && level.tally.written > earlier) {
        observe::Written written{tenant, level.tally.name(), level.tally.written - earlier};
        for (auto chunk = *held - written.chunks; chunk < *held; ++chunk)
          written.bytes += level.parcels.bytes_of(own, chunk);
        observe::post({std::move(written)});
      }
      if (*held >= own.end()) return;
      level.tally.unwritten += own.end() - std::max(*held, own.first);
      ++losses;
    });
  }
}

bool Tiers::Writing::ended(Seconds patience) const {
  for (std::size_t i = 0; i < tasks_.size(); ++i) {
    if (!tiers_.levels_[i]->writer.done(tasks_[i], patience)) return false;
  }
  return true;
}

std::int64_t Tiers::Writing::wanted(std::int64_t end) const {
  std::int64_t first = std::ssize(*keys_);
  for (const auto& held : *held_) {
    if (held && *held >= end) first = std::min(first, *held);
  }
  return first;
}

Tiers::Tiers(const KVStoreOptions& options, const Layout& layout, const record::KeyRing& ring)
    : parcels_(layout, options.seal), timeout_(options.timeout) {
  if (options.disk) {
    disk_ = std::make_unique<Level>("disk", parcels_, options, kDiskReaders);
    disk_->tier = open_disk(options, ring, parcels_, disk_->tally);
    levels_.push_back(disk_.get());
  }
  if (options.remote) {
    remote_ = std::make_unique<Level>("remote", parcels_, options, RemoteQueue::kReaders);
    remote_->tier = open_remote(options, ring, parcels_, remote_->tally);
    levels_.push_back(remote_.get());
  }
}

Tiers::~Tiers() {
  for (Level* level : levels_)
    level->writer.submit([level] { tallied(*level, [&] { level->tier->close(); }); });
}

Holdings Tiers::find(std::span<const Key> keys, std::int64_t from) {
  Holdings found{{}, from};
  for (Level* level : levels_) {
    auto holding = level->tier->find(keys, found.end);
    if (holding->end() <= found.end) continue;
    const std::int64_t first = std::exchange(found.end, holding->end());
    found.sources.push_back({level, std::move(holding), first});
  }
  return found;
}

bool Tiers::written(Seconds patience) {
  return std::ranges::all_of(
      levels_, [&](Level* level) { return level->writer.done(level->writer.newest(), patience); });
}

void Tiers::held_up(Seconds time) {
  if (!remote_ || idle(*remote_)) return;
  held_up_ += time.count();
  if (held_up_ < 1) return;
  held_up_ = 0;
  ++remote_->sheddings;
  remote_->tally.fault("the server takes chunks more slowly than they are saved");
}

bool Tiers::behind_writes(const char* operation, void (Tier::*action)()) {
  const auto failed = std::make_shared<std::atomic<bool>>(false);
  std::vector<std::int64_t> tasks;
  tasks.reserve(levels_.size());
  for (Level* level : levels_) {
    tasks.push_back(level->writer.submit([failed, level, action] {
      if (!tallied(*level, [&] { (*level->tier.*action)(); })) *failed = true;
    }));
  }
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    if (!levels_[i]->writer.done(tasks[i], timeout_))
      throw Error(concat(operation, ": writes did not end in ", timeout_.count(), " s"));
  }
  return !*failed;
}

bool Tiers::flush(const char* operation) {
  const std::int64_t reported = reported_losses_;
  const bool synced = behind_writes(operation, &Tier::sync);
  const std::int64_t losses = losses_;
  reported_losses_ = losses;
  return synced && losses == reported;
}

void Tiers::clear(const char* operation) {
  for (Level* level : levels_) level->tally.reset();
  if (!behind_writes(operation, &Tier::clear))
    throw Error(concat(operation, ": the disk tier could not be emptied; the log says why"));
}

void Tiers::close(const char* operation) { behind_writes(operation, &Tier::close); }

void Tiers::add_to(KVStoreStats& stats) const {
  if (disk_) stats.disk = disk_->tier->stats();
  if (remote_) stats.remote = remote_->tier->stats();
}

}  // namespace tokenferry::kv
