#include "kv/client/groups.hpp"

#include <algorithm>
#include <iterator>
#include <numeric>

#include "core/check.hpp"

namespace tokenferry::kv {
namespace {

std::int64_t page_tokens_of(const LayerGroup& group) { return group.page_tokens.value_or(1); }

}  // namespace

PageList PageList::part(std::int64_t first, std::int64_t count, std::int64_t chunk_pages) const {
  const auto at = [&](std::int64_t chunk) {
    return ids.begin() +
           std::clamp<std::int64_t>((chunk * chunk_pages) - skipped, 0, std::ssize(ids));
  };
  return {{at(first), at(first + count)}, first == 0 ? skipped : 0};
}

std::vector<LayerGroup> checked_groups(const KVStoreOptions& options, std::size_t layers) {
  const char* operation = "KVStore";
  if (layers == 0) refuse(operation, "pages must have at least one layer");
  std::vector<LayerGroup> groups = options.groups;
  if (groups.empty()) {
    auto& all = groups.emplace_back().layers;
    all.resize(layers);
    std::iota(all.begin(), all.end(), 0);
  }
  require_range<std::size_t>(operation, "the number of groups", groups.size(), 1,
                             Series::kMost / 2);
  std::vector<bool> seen(layers);
  for (LayerGroup& group : groups) {
    const std::int64_t page_tokens =
        group.page_tokens.emplace(group.page_tokens.value_or(options.page_tokens));
    require_range(operation, "page_tokens", page_tokens, 1, 1 << 20);
    if (options.chunk_tokens % page_tokens != 0) {
      refuse(operation, "chunk_tokens must be a multiple of page_tokens = ", page_tokens, ", got ",
             options.chunk_tokens);
    }
    require_range(operation, "a group's window", group.window.value_or(1), 1,
                  std::int64_t{1} << 39);
    if (group.window && group.state)
      refuse(operation, "a group with a state must have no window, got ", *group.window);
    if (group.layers.empty()) refuse(operation, "each group must have a layer, got one without");
    std::ranges::sort(group.layers);
    for (const std::int64_t layer : group.layers) {
      require_range(operation, "a group's layer", layer, 0, std::ssize(seen) - 1);
      if (seen[layer]) refuse(operation, "each layer must be in one group, got ", layer, " twice");
      seen[layer] = true;
    }
  }
  if (const auto lacking = std::ranges::find(seen, false); lacking != seen.end())
    refuse(operation, "each layer must be in one group, got none for ", lacking - seen.begin());
  return groups;
}

Groups::Groups(const char* operation, const Pages& pages, const KVStoreOptions& options)
    : groups_(options.groups), chunk_tokens_(options.chunk_tokens), page_counts_(groups_.size()) {
  for (std::size_t number = 0; number < groups_.size(); ++number) {
    const LayerGroup& group = groups_[number];
    const auto add = [&](std::int64_t first_page, std::int64_t count, std::int64_t reach) {
      series_.push_back(
          {Layout(operation, pages, count, options.pack, group.layers), number, first_page, reach});
      page_counts_[number] = series_.back().layout.page_count;
    };
    const std::int64_t chunk_pages = chunk_tokens_ / page_tokens_of(group);
    const std::int64_t whole = window_pages(group) / chunk_pages;
    const std::int64_t rest = window_pages(group) % chunk_pages;
    if (rest > 0) add(chunk_pages - rest, rest, whole + 1);
    if (rest == 0 || whole > 0) add(0, chunk_pages - rest, whole);
  }
  // The chains go first, and each kind keeps its order.
  auto chains_end = series_.begin();
  for (auto one = series_.begin(); one != series_.end(); ++one) {
    if (one->reach == 0) std::rotate(chains_end++, one, one + 1);
  }
}

Layout Groups::combined() const {
  Layout all = series_.front().layout;
  for (const SeriesLayout& one : std::span(series_).subspan(1)) all.append(one.layout);
  return all;
}

std::vector<Series> Groups::describe(bool sealed) const {
  std::vector<Series> all;
  all.reserve(series_.size());
  for (const SeriesLayout& one : series_) all.push_back({one.layout.format(sealed), one.reach});
  return all;
}

std::vector<SeriesPages> Groups::to_save(const GroupPageIds& page_ids, Prompt& prompt) const {
  check_count("save", page_ids);
  const std::int64_t chunks = std::ssize(prompt.keys);
  const auto range_of = [&](const LayerGroup& group) {
    return PageRange{0, chunks * chunk_tokens_ / page_tokens_of(group)};
  };
  for (std::size_t group = 0; group < groups_.size(); ++group) {
    check_ids("save", group, page_ids[group], range_of(groups_[group]),
              window_pages(groups_[group]) > 0 ? -1 : 0);
  }
  std::vector<SeriesPages> all;
  for (const SeriesLayout& one : series_) {
    auto& given = prompt.series[all.size()].given;
    const std::span ids =
        all.emplace_back(select(one, page_ids[one.group], range_of(groups_[one.group]))).pages.ids;
    const std::int64_t count = one.layout.chunk_pages;
    for (std::int64_t chunk = 0; one.reach > 0 && chunk < chunks; ++chunk) {
      if (std::ranges::min(ids.subspan(chunk * count, count)) >= 0) given.push_back(chunk);
    }
  }
  return all;
}

std::vector<SeriesPages> Groups::to_load(const GroupPageIds& page_ids, const LoadOptions& options,
                                         std::int64_t stop) const {
  check_count("load", page_ids);
  const auto& starts = options.group_starts;
  if (!starts.empty() && starts.size() != size())
    refuse("load", "start must have one position for each of ", size(), " groups, got ",
           starts.size());
  std::vector<PageRange> ranges;
  for (std::size_t number = 0; number < groups_.size(); ++number) {
    const LayerGroup& group = groups_[number];
    const auto ids = page_ids[number];
    const std::int64_t start = starts.empty() ? options.start : starts[number];
    require_range("load", "start", start, options.start, stop);
    const std::int64_t page_tokens = page_tokens_of(group);
    if (!group.state && (start % page_tokens != 0 || stop % page_tokens != 0)) {
      refuse("load", "start and stop must be multiples of page_tokens = ", page_tokens, ", got ",
             start, " and ", stop);
    }
    PageRange range{start / page_tokens, stop / page_tokens};
    if (group.window) range.begin = std::max(range.begin, range.end - window_pages(group));
    if (group.state && stop > 0) {
      // A caller that has all else may lack only the state, or nothing.
      const bool wanted =
          start < stop || (range.end <= std::ssize(ids) && ids[range.end - 1] != -1);
      range.begin = range.end - (wanted ? 1 : 0);
    }
    check_ids("load", number, ids, range, 0);
    if (range.begin < range.end)
      check_distinct(number, ids.subspan(range.begin, range.end - range.begin));
    ranges.push_back(range);
  }
  std::vector<SeriesPages> all;
  all.reserve(series_.size());
  for (const SeriesLayout& one : series_)
    all.push_back(select(one, page_ids[one.group], ranges[one.group]));
  return all;
}

SeriesPages Groups::select(const SeriesLayout& series, std::span<const std::int32_t> ids,
                           PageRange range) const {
  const std::int64_t chunk_pages = chunk_tokens_ / page_tokens_of(groups_[series.group]);
  SeriesPages own{{}, range.begin / chunk_pages};
  for (std::int64_t chunk = own.first; chunk * chunk_pages < range.end; ++chunk) {
    const std::int64_t first = (chunk * chunk_pages) + series.first_page;
    const std::int64_t begin = std::max(first, range.begin);
    const std::int64_t end = std::min(first + series.layout.chunk_pages, range.end);
    if (begin >= end) continue;
    if (own.pages.ids.empty()) own = {{{}, begin - first}, chunk};
    own.pages.ids.insert(own.pages.ids.end(), ids.begin() + begin, ids.begin() + end);
  }
  return own;
}

void Groups::check_count(const char* operation, const GroupPageIds& page_ids) const {
  if (page_ids.size() == groups_.size()) return;
  refuse(operation, "page_ids must have a list for each of ", groups_.size(), " groups, got ",
         page_ids.size());
}

void Groups::check_ids(const char* operation, std::size_t group, std::span<const std::int32_t> ids,
                       PageRange range, std::int32_t least) const {
  if (range.begin < range.end && std::ssize(ids) < range.end) {
    refuse(operation, name_of(group), " must name ", range.end, " pages for ",
           range.end * page_tokens_of(groups_[group]), " tokens, got ", ids.size());
  }
  for (auto i = range.begin; i < range.end; ++i) {
    if (ids[i] < least || ids[i] >= page_counts_[group]) {
      refuse(operation, name_of(group), " must be from ", least, " to ", page_counts_[group] - 1,
             ", got ", ids[i], " at position ", i);
    }
  }
}

/// Two writers of one page would leave a mixture in it.
void Groups::check_distinct(std::size_t group, std::span<const std::int32_t> ids) const {
  std::vector<bool> seen(page_counts_[group]);
  for (const std::int32_t id : ids) {
    if (seen[id])
      refuse("load", name_of(group), " must differ from each other, got ", id, " twice");
    seen[id] = true;
  }
}

std::string Groups::name_of(std::size_t group) const {
  return groups_.size() == 1 ? "page_ids" : concat("page_ids[", group, "]");
}

}  // namespace tokenferry::kv
