#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kv/client/layout.hpp"

namespace tokenferry::kv {

/// The pages of one transfer in one series. They fill its chunks in order, but a load may leave out
/// pages at the start of the first chunk and the end of the last.
struct PageList {
  std::vector<std::int32_t> ids;
  std::int64_t skipped = 0;  ///< At the start.

  [[nodiscard]] std::int64_t chunks(std::int64_t chunk_pages) const {
    return ids.empty() ? 0 : divide_up(skipped + std::ssize(ids), chunk_pages);
  }
  /// The pages of `count` chunks from `first` on.
  [[nodiscard]] PageList part(std::int64_t first, std::int64_t count,
                              std::int64_t chunk_pages) const;
};

struct SeriesPages {
  PageList pages;
  std::int64_t first = 0;  ///< The chunk in which they start.
};

/// What a series holds of a group's pages in each chunk.
///
/// A full group is one series. A window that is no whole number of chunks is two, so that a restore
/// moves no page from before it: each chunk's last pages, in which a window starts, and its other
/// pages. A state is a window of one page.
struct SeriesLayout {
  Layout layout;
  std::size_t group;
  std::int64_t first_page;  ///< In a chunk. `layout` has the number of pages.
  std::int64_t reach;       ///< As in `Series`.
};

/// Refuses groups that break a rule, and returns the rest with their layers in order and their
/// `page_tokens` set. Without groups, one has all layers.
std::vector<LayerGroup> checked_groups(const KVStoreOptions& options, std::size_t layers);

/// The caller's pages, as the series that a store keeps of them.
class Groups {
 public:
  /// `options.groups` is from `checked_groups`.
  Groups(const char* operation, const Pages& pages, const KVStoreOptions& options);

  [[nodiscard]] std::size_t size() const { return groups_.size(); }
  [[nodiscard]] const std::vector<SeriesLayout>& series() const { return series_; }
  [[nodiscard]] const LayerGroup& group_of(std::size_t series) const {
    return groups_[series_[series].group];
  }
  /// All series together, to size what must serve each.
  [[nodiscard]] Layout combined() const;
  /// As the cache is told of them.
  [[nodiscard]] std::vector<Series> describe(bool sealed) const;

  /// For each series, checked. It fills in what is `given` of the prompt's loose series.
  [[nodiscard]] std::vector<SeriesPages> to_save(const GroupPageIds& page_ids,
                                                 Prompt& prompt) const;
  [[nodiscard]] std::vector<SeriesPages> to_load(const GroupPageIds& page_ids,
                                                 const LoadOptions& options,
                                                 std::int64_t stop) const;

 private:
  /// Positions in a group's list of page ids.
  struct PageRange {
    std::int64_t begin;
    std::int64_t end;
  };

  void check_count(const char* operation, const GroupPageIds& page_ids) const;
  void check_ids(const char* operation, std::size_t group, std::span<const std::int32_t> ids,
                 PageRange range, std::int32_t least) const;
  void check_distinct(std::size_t group, std::span<const std::int32_t> ids) const;
  [[nodiscard]] SeriesPages select(const SeriesLayout& series, std::span<const std::int32_t> ids,
                                   PageRange range) const;
  [[nodiscard]] std::string name_of(std::size_t group) const;

  std::vector<LayerGroup> groups_;
  std::int64_t chunk_tokens_;
  std::vector<SeriesLayout> series_;
  std::vector<std::int64_t> page_counts_;  // By group.
};

/// The pages before a stop that a restore needs of a window or state group; 0 for a full one.
inline std::int64_t window_pages(const LayerGroup& group) {
  return group.state ? 1 : divide_up(group.window.value_or(0), group.page_tokens.value_or(1));
}

}  // namespace tokenferry::kv
