#include "kv/cache/tiers/tiers.hpp"

#include <algorithm>
#include <cstdio>
#include <tuple>
#include <utility>

namespace tokenferry::kv {
namespace {

/// Whether `action` ran without a fault.
template <class Action>
bool attempt(Tier& tier, const Action& action) {
  try {
    action();
    return true;
  } catch (const std::exception& error) {
    tier.fault(error.what());
    return false;
  }
}

}  // namespace

void Tier::fault(const std::string& cause) {
  const std::scoped_lock lock(log_mutex_);
  const std::int64_t number = ++errors_;
  if (!quiet_.passed()) return;
  quiet_ = Deadline(Seconds(10));
  const auto line =
      concat(traits.name, " tier: ", cause, " (error ", number, "; it costs only misses)");
  if (log_) {
    log_(line);
  } else {
    std::fputs(concat("tokenferry: ", line, "\n").c_str(), stderr);
  }
}

TierStats Tier::stats() const {
  return {.written_chunks = written,
          .unwritten_chunks = unwritten,
          .loaded_chunks = loaded,
          .errors = errors_};
}

std::int64_t Level::write(PooledChunks source, std::shared_ptr<Tier::Held> held,
                          Cache::OnWritten on_written) {
  if (idle()) held_up = 0;
  source.shed = [this, before = sheddings.load()] { return sheddings != before; };
  return writer.submit([this, source, held = std::move(held), report = std::move(on_written)] {
    const std::int64_t earlier = tier->written;
    const std::int64_t earlier_bytes = tier->written_bytes;
    if (held->value_or(source.first) >= source.first && !source.shed())
      attempt(*tier, [&] { tier->write(source, *held); });
    const std::int64_t end = held->emplace(held->value_or(-1));
    if (const std::int64_t chunks = tier->written - earlier; chunks > 0 && report)
      report(tier->traits.name, chunks, tier->written_bytes - earlier_bytes);
    if (end >= source.end()) return;
    tier->unwritten += source.end() - std::max(end, source.first);
    ++losses;
  });
}

void Holdings::drop(std::span<const std::int64_t> chunks) const {
  for (const Source& source : sources) {
    const std::span own(std::ranges::lower_bound(chunks, source.first),
                        std::ranges::lower_bound(chunks, source.holding->end()));
    if (own.empty()) continue;
    source.level->tier->fault(concat(own.size(), " chunks were unreadable or damaged"));
    attempt(*source.level->tier, [&] { source.holding->drop(own); });
  }
}

Tiers::Tiers(const CacheOptions& options) : timeout_(options.timeout) {
  for (const auto& open : options.tiers) levels.emplace_back(open());
}

Tiers::~Tiers() {
  for (Level& level : levels)
    level.writer.submit([&tier = *level.tier] { attempt(tier, [&] { tier.close(); }); });
}

Holdings Tiers::find(const Sequence& sequence, std::int64_t from) {
  Holdings found{{}, from};
  for (Level& level : levels) {
    auto holding = level.tier->find(sequence, found.end);
    if (holding->end() <= found.end) continue;
    const std::int64_t first = std::exchange(found.end, holding->end());
    found.sources.push_back({&level, std::move(holding), first});
  }
  return found;
}

bool Tiers::await_backlog(Seconds patience) {
  const auto begin = Deadline::Clock::now();
  if (std::ranges::all_of(levels, [&](Level& level) { return level.idle(patience); })) return true;
  const Seconds waited = Deadline::Clock::now() - begin;
  for (Level& level : levels) {
    if (!level.tier->traits.sheds || level.idle()) continue;
    level.held_up += waited.count();
    if (level.held_up < 1) continue;
    level.held_up = 0;
    ++level.sheddings;
    level.tier->fault("the server takes chunks more slowly than they are saved");
  }
  return false;
}

const char* Tiers::behind_writes(const char* operation, void (Tier::*action)(), bool counts_loss) {
  const auto failed = std::make_shared<std::atomic<const char*>>(nullptr);
  std::vector<std::pair<Worker*, std::int64_t>> tasks;
  for (Level& level : levels) {
    tasks.emplace_back(&level.writer, level.writer.submit([failed, &level, action, counts_loss] {
      Tier& tier = *level.tier;
      if (attempt(tier, [&] { (tier.*action)(); })) return;
      *failed = tier.traits.name;
      // A sync fails only once for a loss, and its caller may have been interrupted by now.
      if (counts_loss) ++level.losses;
    }));
  }
  for (const auto& [writer, task] : tasks) {
    if (!writer->done(task, timeout_))
      throw Error(concat(operation, ": writes did not end in ", timeout_.count(), " s"));
  }
  return *failed;
}

bool Tiers::flush(const char* operation) {
  const std::int64_t reported = reported_losses_;
  behind_writes(operation, &Tier::sync, true);
  const std::int64_t now = losses();
  reported_losses_ = now;
  return now == reported;
}

std::int64_t Tiers::losses() const {
  std::int64_t all = 0;
  for (const Level& level : levels) all += level.losses;
  return all;
}

void Tiers::clear(const char* operation) {
  for (const Level& level : levels) level.tier->reset_counts();
  if (const char* tier = behind_writes(operation, &Tier::clear))
    throw Error(concat(operation, ": the ", tier, " tier could not be emptied; the log says why"));
}

Erasures Tiers::drop(const DropOrder& order) {
  std::vector<std::tuple<Level*, std::int64_t, std::shared_ptr<Erasure>>> tasks;
  for (Level& level : levels) {
    const auto erasure = std::make_shared<Erasure>();
    const auto erase = [&tier = *level.tier, order, erasure] {
      try {
        tier.drop(order, *erasure);
      } catch (const std::exception& error) {
        erasure->fail(error.what());
      }
    };
    tasks.emplace_back(&level, level.writer.submit(erase), erasure);
  }
  Erasures all;
  for (const auto& [level, task, erasure] : tasks) {
    all[level->tier->traits.name] =
        level->writer.done(task, timeout_)
            ? *erasure
            : Erasure{.failure = concat("the erasing did not end in ", timeout_.count(), " s")};
  }
  return all;
}

std::map<std::string, TierStats> Tiers::stats() const {
  std::map<std::string, TierStats> all;
  for (const Level& level : levels) all[level.tier->traits.name] = level.tier->stats();
  return all;
}

}  // namespace tokenferry::kv
