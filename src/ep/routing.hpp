#pragma once

#include <memory>
#include <vector>

#include "ep/census.hpp"
#include "ep/seating.hpp"
#include "observe/events.hpp"

namespace tokenferry::ep {

/// Hands out aligned parts of a block. Without a block it only measures.
class Carver {
 public:
  explicit Carver(std::byte* block) : block_(block) {}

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
  std::shared_ptr<const Seating> seating;
  Shape shape{};  ///< For the host.
  std::int64_t batch = 0;
  std::int64_t tokens = 0;
  bool by_legs = false;  ///< As in `Note`.
  bool relayed = false;
  Census census;
  Tensor exports;  ///< As in `RouteArgs`.
  Tensor lists;
  std::vector<void*> streams;  ///< On which those two were made, where that is known.

  [[nodiscard]] Shape device_shape() const {
    Shape result = shape;
    if (seating) result.placement = seating->on_device();
    return result;
  }

  [[nodiscard]] int export_width() const {
    return by_legs || shape.ranks() == 1 ? shape.most_legs() : 1;
  }
  /// The most rows that the outbox may need on the way out.
  [[nodiscard]] std::int64_t export_rows() const { return tokens * export_width(); }
  [[nodiscard]] std::int64_t arrivals() const {
    return shape.ranks() == 1 ? tokens : shape.ranks() * census.most_tokens;
  }

  [[nodiscard]] Lists parts() const {
    Carver carver(static_cast<std::byte*>(lists.data));
    return {carver.take<std::byte>(Tables::bytes(shape, census.relay_bases)),
            carver.take<std::int32_t>(shape.ranks() * census.most_tokens * shape.top_k),
            carver.take<Term>(census.most_tokens * shape.top_k),
            carver.take<Term>(census.replies_out * shape.reply_width()),
            carver.take<Term>(census.relays * shape.top_k),
            carver.take<float>(census.rows),
            carver.take<Origin>(1),
            carver.bytes()};
  }
  [[nodiscard]] Tables tables() const { return {shape, static_cast<std::byte*>(lists.data)}; }
};

/// Adds what all ranks have sent to each expert.
inline void add_slots(const Routing& routing, Notes notes, std::vector<std::int64_t>& by_expert) {
  for (int entry = 0; entry < routing.shape.placement.experts; ++entry) {
    const int expert = routing.seating ? routing.seating->expert_of(entry) : entry;
    for (const Note* note : notes) by_expert[expert] += note->counts()[entry];
  }
}

/// Tells an observer which experts and which ranks got a dispatch's slots.
inline void record_slots(const Routing& routing, Notes notes, std::size_t experts,
                         observe::Exchange& exchange) {
  exchange.slots.resize(experts);
  add_slots(routing, notes, exchange.slots);
  const plan::Placement& placement = routing.shape.placement;
  exchange.rank_slots.resize(placement.ranks);
  for (int entry = 0; entry < placement.experts; ++entry) {
    std::int64_t& slots = exchange.rank_slots[placement.owner(entry)];
    for (const Note* note : notes) slots += note->counts()[entry];
  }
  exchange.placed = routing.seating != nullptr;
}

}  // namespace tokenferry::ep
