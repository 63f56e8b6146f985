#pragma once

#include <memory>
#include <vector>

#include "ep/dispatch_layout.hpp"
#include "ep/placement_map.hpp"
#include "observe/events.hpp"

namespace tokenferry::ep {

/// Hands out aligned parts of a block. Without a block it only measures.
class BumpAllocator {
 public:
  explicit BumpAllocator(std::byte* block) : block_(block) {}

  template <class Item>
  Item* take(std::int64_t count) {
    std::byte* part = block_ != nullptr ? block_ + bytes_ : nullptr;
    bytes_ += round_up(count * std::int64_t{sizeof(Item)}, 256);
    return reinterpret_cast<Item*>(part);
  }

  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

 private:
  std::byte* block_;
  std::int64_t bytes_ = 0;
};

/// The parts of `Routing::lists`; `ResolveArgs` describes them.
struct Lists {
  std::byte* tables;
  std::int32_t* targets;
  Term* totals;
  Term* replies;
  Term* relays;
  float* weights;
  Origin* origin;  ///< Of a static group.
  std::int64_t bytes;
};

/// Where the rows of one dispatch went, so that others can go the same way or come back.
struct Routing {
  std::shared_ptr<const void> group;  ///< Identifies the group, and keeps nothing of it alive.
  std::shared_ptr<const PlacementMap> placement_map;
  Shape shape{};  ///< For the host.
  std::int64_t batch = 0;
  std::int64_t tokens = 0;
  bool by_destination = false;  ///< As in `Header`.
  bool relayed = false;
  DispatchLayout layout;
  Tensor exports;  ///< As in `RouteArgs`.
  Tensor lists;
  std::vector<void*> streams;  ///< On which those two were made, where that is known.

  [[nodiscard]] Shape device_shape() const {
    Shape result = shape;
    if (placement_map) result.placement = placement_map->on_device();
    return result;
  }

  [[nodiscard]] int export_width() const {
    return by_destination || shape.ranks() == 1 ? shape.most_destinations() : 1;
  }
  /// The most rows that the outbox may need on the way out.
  [[nodiscard]] std::int64_t export_rows() const { return tokens * export_width(); }
  [[nodiscard]] std::int64_t arrivals() const {
    return shape.ranks() == 1 ? tokens : shape.ranks() * layout.most_tokens;
  }

  [[nodiscard]] Lists parts() const {
    BumpAllocator block_parts(static_cast<std::byte*>(lists.data));
    return {block_parts.take<std::byte>(Tables::bytes(shape, layout.relay_bases)),
            block_parts.take<std::int32_t>(shape.ranks() * layout.most_tokens * shape.top_k),
            block_parts.take<Term>(layout.most_tokens * shape.top_k),
            block_parts.take<Term>(layout.replies_out * shape.reply_width()),
            block_parts.take<Term>(layout.relays * shape.top_k),
            block_parts.take<float>(layout.rows),
            block_parts.take<Origin>(1),
            block_parts.bytes()};
  }
  [[nodiscard]] Tables tables() const { return {shape, static_cast<std::byte*>(lists.data)}; }
};

/// Adds what all ranks have sent to each expert.
inline void add_slots(const Routing& routing, Headers headers,
                      std::vector<std::int64_t>& by_expert) {
  for (int entry = 0; entry < routing.shape.placement.experts; ++entry) {
    const int expert = routing.placement_map ? routing.placement_map->expert_of(entry) : entry;
    for (const Header* header : headers) by_expert[expert] += header->counts()[entry];
  }
}

/// Tells an observer which experts and which ranks got a dispatch's slots.
inline void record_slots(const Routing& routing, Headers headers, std::size_t experts,
                         observe::ExpertCall& exchange) {
  exchange.slots.resize(experts);
  add_slots(routing, headers, exchange.slots);
  const plan::Placement& placement = routing.shape.placement;
  exchange.rank_slots.resize(placement.ranks);
  for (int entry = 0; entry < placement.experts; ++entry) {
    std::int64_t& slots = exchange.rank_slots[placement.owner(entry)];
    for (const Header* header : headers) slots += header->counts()[entry];
  }
  exchange.placed = routing.placement_map != nullptr;
}

}  // namespace tokenferry::ep
