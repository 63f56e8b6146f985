#include "kv/tiers/tiers.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "kv/tiers/disk.hpp"
#include "kv/tiers/remote.hpp"

namespace tokenferry::kv {
namespace {

constexpr int kDiskReaders = 8;  // Reads of a megabyte fill an NVMe drive at this depth.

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

Tiers::Writing::Writing(Tiers& tiers, std::shared_ptr<const std::vector<Key>> keys)
    : tiers_(tiers),
      keys_(std::move(keys)),
      held_(std::make_shared<std::vector<std::optional<std::int64_t>>>(tiers.levels_.size())) {}

void Tiers::Writing::add(const Pooled& source) {
  for (std::size_t i = 0; i < held_->size() && !keys_->empty(); ++i) {
    Level& level = *tiers_.levels_[i];
    level.writer.submit([&level, &lost = tiers_.lost_, keys = keys_, all = held_, i, source] {
      auto& held = (*all)[i];
      if (held.value_or(source.first) >= source.first)
        tallied(level, [&] { level.tier->write(*keys, source, held); });
      held = held.value_or(-1);
      if (*held >= source.end()) return;
      level.tally.unwritten += source.end() - std::max(*held, source.first);
      lost = true;
    });
  }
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

void Tiers::behind_writes(const char* operation, void (Tier::*action)()) {
  std::vector<std::int64_t> tasks;
  tasks.reserve(levels_.size());
  for (Level* level : levels_) {
    tasks.push_back(level->writer.submit([this, level, action] {
      if (!tallied(*level, [&] { (*level->tier.*action)(); })) lost_ = true;
    }));
  }
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    if (!levels_[i]->writer.done(tasks[i], timeout_))
      throw Error(concat(operation, ": writes did not end in ", timeout_.count(), " s"));
  }
}

bool Tiers::flush(const char* operation) {
  behind_writes(operation, &Tier::sync);
  return !lost_.exchange(false);
}

void Tiers::clear(const char* operation) {
  for (Level* level : levels_) level->tally.reset();
  behind_writes(operation, &Tier::clear);
  if (lost_.exchange(false))
    throw Error(concat(operation, ": the disk tier could not be emptied; delete its folder"));
}

void Tiers::close(const char* operation) { behind_writes(operation, &Tier::close); }

void Tiers::add_to(KVStoreStats& stats) const {
  if (disk_) stats.disk = disk_->tier->stats();
  if (remote_) stats.remote = remote_->tier->stats();
}

}  // namespace tokenferry::kv
