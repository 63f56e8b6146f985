#include "ep/agreement.hpp"

#include <algorithm>
#include <utility>

#include "ep/arguments.hpp"
#include "ep/validation.hpp"

namespace tokenferry::ep {

std::int64_t Agreement::header_bytes(const Shape& shape) {
  const int experts = shape.placement.experts;
  return Header::bytes(shape.bins() - experts + PlacementMap::most_entries(experts));
}

void Agreement::check_ids(const Operation& operation, const Header& own,
                          const BadId& first_bad) const {
  if (own.counts()[operation.routing->shape.bad_bin()] > 0) refuse_id(options_, first_bad);
}

std::span<const std::byte> Agreement::write_header(const Operation& operation, Header& own) {
  const Routing& routing = *operation.routing;
  own = {.batch = operation.new_routing ? batches_ + 1 : routing.batch,
         .placement_map = routing.placement_map ? routing.placement_map->fingerprint() : 0,
         .format = operation.payload.format,
         .call = operation.call,
         .weighted = static_cast<std::uint8_t>(operation.weighted),
         .by_destination = static_cast<std::uint8_t>(routing.by_destination),
         .relayed = static_cast<std::uint8_t>(routing.relayed),
         .packs = static_cast<std::uint8_t>(operation.packs),
         .parts = static_cast<std::int16_t>(operation.parts),
         .waited = waited_.count()};
  // A collective needs one size from all ranks, even from those that have made another call.
  const int bins = operation.new_routing ? routing.shape.bins() : 0;
  const std::size_t size = over_network_ ? longest_ : Header::bytes(bins);
  gathered_.resize(size * headers_.size());
  for (std::size_t rank = 0; rank < headers_.size(); ++rank) {
    headers_[rank] = reinterpret_cast<const Header*>(&gathered_[rank * size]);
  }
  return {reinterpret_cast<const std::byte*>(&own), size};
}

void Agreement::record_wait(const Operation& operation, observe::Time posted) {
  waited_ = observe::Clock::now() - posted;
  if (!operation.trace) return;
  operation.trace->agreed = posted + waited_;
  operation.trace->waited = waited_;
  for (const Header* header : headers_) {
    // Another host's header may hold any number.
    const auto earlier = std::clamp<std::int64_t>(header->waited, 0, std::int64_t{1} << 50);
    operation.trace->earlier_waits.emplace_back(std::chrono::nanoseconds(earlier));
  }
}

void Agreement::check(Operation& operation, const BadId& first_bad,
                      std::vector<std::byte>& tables) {
  check_same_call(operation.name, headers_);
  if (!operation.new_routing) return;
  Routing& routing = *operation.new_routing;
  const Shape& shape = routing.shape;
  for (int rank = 0; over_network_ && rank < shape.ranks(); ++rank) {
    validate_header(shape, options_.max_tokens, rank, *headers_[rank]);
  }
  check_ids(operation, *headers_[shape.rank], first_bad);
  check_dispatch_headers(shape, options_.expert_alignment, headers_);
  routing.layout = compute_layout(shape, hosts_, options_.expert_alignment, headers_, tables);
  routing.batch = ++batches_;
  count_slots(routing, operation.trace.get());
}

void Agreement::count_slots(const Routing& routing, observe::ExpertCall* trace) {
  const plan::Placement& placement = routing.shape.placement;
  if (trace != nullptr) {
    trace->slots.resize(options_.num_experts);
    trace->rank_slots.resize(placement.ranks);
    trace->placed = routing.placement_map != nullptr;
  }
  const std::scoped_lock lock(mutex_);
  for (int entry = 0; entry < placement.experts; ++entry) {
    const int expert = routing.placement_map ? routing.placement_map->expert_of(entry) : entry;
    std::int64_t slots = 0;
    for (const Header* header : headers_) slots += header->counts()[entry];
    counts_[expert] += slots;
    if (trace == nullptr) continue;
    trace->slots[expert] += slots;
    trace->rank_slots[placement.owner(entry)] += slots;
  }
}

void Agreement::count_replies(const DispatchLayout& layout) {
  const std::scoped_lock lock(mutex_);
  replies_sent_ += layout.replies_out + layout.relays;
  replies_received_ += layout.replies_in;
}

void Agreement::add_stats(ExpertGroupStats& stats) {
  const std::scoped_lock lock(mutex_);
  stats.replies_sent = replies_sent_;
  stats.replies_received = replies_received_;
}

std::vector<std::int64_t> Agreement::expert_counts(bool reset) {
  const std::scoped_lock lock(mutex_);
  return reset ? std::exchange(counts_, std::vector<std::int64_t>(counts_.size())) : counts_;
}

}  // namespace tokenferry::ep
