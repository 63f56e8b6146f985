#include "kv/cache/match.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace tokenferry::kv {
namespace {

/// A lookup of more loose chunks than this first asks for one series, which rules most stops out.
constexpr std::int64_t kMostAtOnce = 1024;

/// Some chunks of another holding, numbered from `first`.
class Selection final : public Holding {
 public:
  Selection(std::shared_ptr<const Holding> all, std::vector<std::int64_t> chunks,
            std::int64_t first)
      : all_(std::move(all)), chunks_(std::move(chunks)), first_(first) {}

  [[nodiscard]] std::int64_t end() const override { return first_ + std::ssize(chunks_); }

  void read(std::span<const Range> ranges, const Sink& sink) const override {
    std::vector own(ranges.begin(), ranges.end());
    for (Range& range : own) range.chunk = chunks_[range.chunk - first_];
    all_->read(own, sink);
  }

  void drop(std::span<const std::int64_t> chunks) const override {
    std::vector own(chunks.begin(), chunks.end());
    for (std::int64_t& chunk : own) chunk = chunks_[chunk - first_];
    all_->drop(own);
  }

 private:
  std::shared_ptr<const Holding> all_;
  std::vector<std::int64_t> chunks_;
  std::int64_t first_;
};

/// Removes the stops of which `has` lacks one of the `reach` chunks before.
template <class Has>
void keep_stops(std::vector<std::int64_t>& stops, std::int64_t reach, const Has& has) {
  std::int64_t next = 0;
  std::int64_t missing = -1;  // The last such chunk before `next`.
  std::size_t kept = 0;
  for (const std::int64_t stop : stops) {
    const std::int64_t first = stop - std::min(stop, reach);
    for (next = std::max(next, first); next < stop; ++next) {
      if (!has(next)) missing = next;
    }
    if (missing < first) stops[kept++] = stop;
  }
  stops.resize(kept);
}

}  // namespace

Access PromptAccess::chain(std::size_t series, std::int64_t end) const {
  Sequence sequence{{prompt->keys.begin(), prompt->keys.begin() + end},
                    prompt->series[series].format,
                    prompt->tenant,
                    series};
  sequence.prompt = prompt;
  if (series > 0) {
    for (Key& key : sequence.keys) key = key_in(key, series);
  }
  return {pool, tiers, index, share, std::make_shared<const Sequence>(std::move(sequence))};
}

Access PromptAccess::loose(const Rating& rating, std::vector<std::int64_t> chunks) const {
  Sequence sequence{{},
                    prompt->series[rating.series].format,
                    prompt->tenant,
                    rating.series,
                    rating,
                    std::move(chunks),
                    prompt};
  for (const std::int64_t chunk : sequence.chunks)
    sequence.keys.push_back(key_in(prompt->keys[chunk], rating.series));
  return {pool, tiers, index, share, std::make_shared<const Sequence>(std::move(sequence))};
}

void LooseChunks::find(std::vector<Wanted> wanted) {
  const Prompt& prompt = *access_.prompt;
  std::vector<Key> keys;
  std::vector<Tier::Sought> sought;
  const auto list = [&] {
    keys.clear();
    sought.clear();
    for (const auto [series, chunk] : wanted) {
      keys.push_back(key_in(prompt.keys[chunk], series));
      sought.push_back(
          {stored_name(prompt, series, chunk), &prompt.series[series].format, prompt.newest_key});
    }
    return !wanted.empty();
  };
  std::vector<bool> held;
  if (list()) add({.pooled = access_.index->pick(keys, held)}, held, wanted);
  for (Level& level : access_.tiers.levels) {
    if (list())
      add({.level = &level, .holding = level.tier->pick(keys, sought, held)}, held, wanted);
  }
}

void LooseChunks::add(Source source, const std::vector<bool>& held, std::vector<Wanted>& wanted) {
  Place place{static_cast<std::int32_t>(sources_.size())};
  sources_.push_back(std::move(source));
  std::size_t left = 0;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (!held[i]) {
      wanted[left++] = wanted[i];
      continue;
    }
    auto& places = places_[wanted[i].series];
    places.resize(access_.prompt->keys.size());
    places[wanted[i].chunk] = place;
    ++place.number;
  }
  wanted.resize(left);
}

bool LooseChunks::held(std::size_t series, std::int64_t chunk) const {
  return chunk >= 0 && chunk < std::ssize(places_[series]) && places_[series][chunk].source >= 0;
}

bool LooseChunks::pooled(std::size_t series, std::int64_t chunk) const {
  return held(series, chunk) && sources_[places_[series][chunk].source].pooled;
}

std::shared_ptr<const Lookup> LooseChunks::select(std::size_t series, std::int64_t first,
                                                  std::int64_t end) const {
  std::vector<std::int64_t> chunks;
  std::shared_ptr<const Lease> pooled = access_.index->find({}, Use::loose);
  Holdings below;
  for (std::int32_t at = 0; at < std::ssize(sources_); ++at) {
    std::vector<std::int64_t> numbers;
    for (auto chunk = first; chunk < end; ++chunk) {
      if (!held(series, chunk)) refuse("cache", "a read's chunks must be held, got ", chunk);
      if (places_[series][chunk].source != at) continue;
      chunks.push_back(chunk);
      numbers.push_back(places_[series][chunk].number);
    }
    if (numbers.empty()) continue;
    const Source& source = sources_[at];
    if (source.pooled) {
      pooled = access_.index->select(*source.pooled, numbers);
    } else {
      below.sources.push_back({source.level,
                               std::make_shared<Selection>(source.holding, numbers, below.end),
                               below.end});
    }
    below.end = std::ssize(chunks);
  }
  return std::make_shared<const Lookup>(
      Lookup{access_.loose({access_.prompt, series, first, end, Worth::shared}, std::move(chunks)),
             std::move(pooled), std::move(below)});
}

Match::Match(PromptAccess access) : access_(std::move(access)) {
  const std::int64_t all = std::ssize(access_.prompt->keys);
  prefix_.pooled = prefix_.held = all;
  for (std::size_t series = 0; series < access_.chains(); ++series) {
    const auto found = std::make_shared<Lookup>(Lookup{access_.chain(series, all)});
    const Sequence& wanted = *found->access.sequence;
    found->pooled = access_.index->find(wanted.keys, Use::lookup);
    found->below = access_.tiers.find(wanted, found->pooled->size());
    prefix_.pooled = std::min(prefix_.pooled, found->pooled->size());
    prefix_.held = std::min(prefix_.held, found->below.end);
    chains_.push_back(found);
  }
  if (chains_.size() < access_.prompt->series.size()) find_stops();
}

void Match::find_stops() {
  const std::vector<Series>& all = access_.prompt->series;
  prefix_.stops.resize(prefix_.held);
  std::iota(prefix_.stops.begin(), prefix_.stops.end(), 1);
  const bool many = prefix_.held * (std::ssize(all) - std::ssize(chains_)) > kMostAtOnce;
  const std::size_t split = many ? chains_.size() + 1 : all.size();
  narrow_stops(chains_.size(), split);
  narrow_stops(split, all.size());

  prefix_.pooled_stops.assign(prefix_.stops.begin(),
                              std::ranges::upper_bound(prefix_.stops, prefix_.pooled));
  for (auto series = chains_.size(); series < all.size(); ++series) {
    keep_stops(prefix_.pooled_stops, all[series].reach,
               [&](std::int64_t chunk) { return loose_.pooled(series, chunk); });
  }

  const std::int64_t last = prefix_.stops.empty() ? 0 : prefix_.stops.back();
  if (chains_.empty()) prefix_.pooled = prefix_.held = last;
  credit(last);
  // Two prompts share the chains up to there, so what is saved there next is worth keeping.
  if (prefix_.held > last) credit(prefix_.held);
  // So is the end of the prompt, though the saves of its answer will go past it.
  if (const auto end = std::ssize(access_.prompt->keys); end > prefix_.held) credit(end);
}

void Match::narrow_stops(std::size_t first_series, std::size_t end_series) {
  const std::vector<Series>& all = access_.prompt->series;
  std::vector<LooseChunks::Wanted> wanted;
  for (auto series = first_series; series < end_series; ++series) {
    std::int64_t next = 0;
    for (const std::int64_t stop : prefix_.stops) {
      for (next = std::max(next, stop - all[series].reach); next < stop; ++next)
        wanted.push_back({series, next});
    }
  }
  loose_.find(std::move(wanted));
  for (auto series = first_series; series < end_series; ++series) {
    keep_stops(prefix_.stops, all[series].reach,
               [&](std::int64_t chunk) { return loose_.held(series, chunk); });
  }
}

void Match::credit(std::int64_t stop) const {
  for (auto series = chains_.size(); series < access_.prompt->series.size(); ++series) {
    const Rating rating = access_.rating(series, stop, Worth::shared);
    access_.index->rate(rating);
    access_.tiers.rate(rating);
  }
}

std::unique_ptr<Cursor> Match::read(std::size_t series, std::int64_t first,
                                    std::int64_t end) const {
  require_range<std::size_t>("cache", "a read's series", series, 0,
                             access_.prompt->series.size() - 1);
  require_range("cache", "a read's end", end, 0, prefix_.held);
  require_range("cache", "a read's first chunk", first, 0, end);
  if (series < chains_.size()) return make_read(chains_[series], first, end);
  return make_read(loose_.select(series, first, end), 0, end - first);
}

}  // namespace tokenferry::kv
