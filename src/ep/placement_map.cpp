#include "ep/placement_map.hpp"

#include <algorithm>
#include <span>
#include <utility>

#include "core/check.hpp"
#include "ep/operation.hpp"

namespace tokenferry::ep {

PlacementMap::PlacementMap(const std::vector<std::vector<std::int64_t>>& lists, const Shape& plain,
                           device::Backend& backend, Kernels& kernels, Seconds timeout)
    : experts_(plain.placement.experts), ranks_(plain.ranks()), table_{0} {
  const char* operation = "dispatch";
  if (std::cmp_not_equal(lists.size(), ranks_)) {
    refuse(operation, "placement must have a list for each of ", ranks_, " ranks, got ",
           lists.size());
  }
  std::vector<std::vector<std::int32_t>> copies(experts_);
  for (const auto& list : lists) {
    for (const std::int64_t id : list) {
      require_range(operation, "an id in placement", id, 0, experts_ - 1);
      if (!copies[id].empty() && copies[id].back() >= table_.back()) {
        refuse(operation, "placement must give a rank each expert once, but rank ",
               table_.size() - 1, " has expert ", id, " twice");
      }
      copies[id].push_back(entries());
      ids_.push_back(static_cast<std::int32_t>(id));
    }
    table_.push_back(entries());
  }
  require_range(operation, "the number of ids in placement", entries(), 0, most_entries(experts_));
  std::int32_t first = 0;
  table_.push_back(first);
  for (int id = 0; id < experts_; ++id) {
    if (copies[id].empty()) {
      refuse(operation, "placement must give every expert a rank, but expert ", id, " has none");
    }
    table_.push_back(first += static_cast<std::int32_t>(copies[id].size()));
  }
  for (const auto& list : copies) table_.insert(table_.end(), list.begin(), list.end());
  for (const std::int32_t word : table_) fingerprint_ = mix(fingerprint_, word);
  fingerprint_ |= 1U;

  const auto bytes = std::ssize(std::as_bytes(std::span(table_)));
  memory_ = backend.allocate(bytes);
  const auto stream = backend.make_stream();
  kernels.upload({memory_.get(), table_.data(), bytes}, {stream.get()});
  backend.finish(Stream{stream.get()}, timeout);
}

}  // namespace tokenferry::ep
