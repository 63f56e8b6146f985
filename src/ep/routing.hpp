#pragma once

#include <memory>
#include <vector>

#include "ep/dispatch_layout.hpp"
#include "ep/placement_map.hpp"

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

  /// Makes `args` route by the placement, if there is one. An expert's copies take its slots in
  /// turn, so with copies this first routes without the placement, to number those slots.
  void apply_placement(RouteArgs& args, Kernels& kernels, Stream stream) const {
    if (!placement_map) return;
    if (placement_map->has_copies()) kernels.route(args, stream);
    args.shape = device_shape();
    args.first_copy = placement_map->first_copy();
    args.copies = placement_map->copies();
  }

  [[nodiscard]] int export_width() const {
    return by_destination || shape.ranks() == 1 ? shape.most_destinations() : 1;
  }
  /// The most rows that the outbox may need on the way out.
  [[nodiscard]] std::int64_t export_rows() const { return tokens * export_width(); }
  [[nodiscard]] std::int64_t arrivals() const {
    return shape.ranks() == 1 ? tokens : shape.ranks() * layout.most_tokens;
  }

  [[nodiscard]] Lists parts() const { return parts(static_cast<std::byte*>(lists.data)); }
  [[nodiscard]] Lists parts(std::byte* block) const {
    BumpAllocator block_parts(block);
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

  /// For making the lists in `block`. The caller adds where the batch's tensors are.
  [[nodiscard]] ResolveArgs resolve_args(std::byte* block, const plan::Hosts& hosts,
                                         const std::int32_t* destinations,
                                         const std::int32_t* destination_rows) const {
    const Lists in = parts(block);
    return {.shape = device_shape(),
            .arrivals = arrivals(),
            .tokens = tokens,
            .tables = {shape, block},
            .destinations = destinations,
            .neighbours = hosts.neighbours(shape.rank),
            .destination_rows = relayed && !shape.invariant ? destination_rows : nullptr,
            .targets = in.targets,
            .replies = in.replies,
            .relays = in.relays,
            .totals = in.totals,
            .weights = in.weights};
  }
};

}  // namespace tokenferry::ep
