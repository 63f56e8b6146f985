#include "ep/steps.hpp"

#include <span>

#include "ep/resolve.hpp"

namespace tokenferry::ep {
namespace {

Choices choices(const TensorView& tensor) {
  return {tensor.data, tensor.dtype, tensor.strides[0], tensor.strides[1]};
}

template <class Item>
Item* as(const TensorView& tensor) {
  return static_cast<Item*>(tensor.data);
}

Sources sources(const Operation& operation, const Plane& plane, const Peer* peers) {
  return {operation.routing->shape.rank, plane.data, plane.stride, peers,
          operation.cargo.stride,        plane.at};
}

std::byte* offset(std::byte* rows, std::int64_t at) {
  return rows != nullptr ? rows + at : nullptr;
}

}  // namespace

std::vector<std::int32_t> leg_table(const plan::Hosts& hosts, int self) {
  std::vector<std::int32_t> legs;
  for (const bool relayed : {false, true}) {
    for (int owner = 0; owner < hosts.ranks(); ++owner) {
      const bool passed_on = relayed && !hosts.together(self, owner);
      legs.push_back(hosts.turn(self, passed_on ? hosts.gateway(self, owner) : owner));
    }
  }
  return legs;
}

Steps::Steps(const Context& context) : context_(context) {
  const auto legs = leg_table(context.hosts(), context.shape.rank);
  const auto bytes = std::ssize(std::as_bytes(std::span(legs)));
  legs_ = context.backend().allocate(bytes);
  const auto stream = context.backend().make_stream();
  context.kernels.upload({legs_.get(), legs.data(), bytes}, {stream.get()});
  context.backend().finish(Stream{stream.get()}, context.fabric.device_timeout());
}

const std::int32_t* Steps::legs(const Routing& routing) const {
  return reinterpret_cast<const std::int32_t*>(legs_.get()) +
         (routing.relayed ? routing.shape.ranks() : 0);
}

SpreadArgs Steps::exporting(const Routing& routing, const Plane& plane, std::byte* rows,
                            std::int64_t stride) {
  return {.sources = {routing.shape.rank, plane.data, plane.stride, nullptr, 0, 0},
          .ranks = 1,
          .arrivals = routing.tokens,
          .targets = as<std::int32_t>(routing.exports),
          .width = routing.export_width(),
          .out = offset(rows, plane.at),
          .out_stride = stride,
          .out_rows = routing.export_rows(),
          .row_bytes = plane.bytes()};
}

void Steps::send_tokens(Operation& operation, const Selection& selection, const Outbox& outbox,
                        Stream stream) const {
  Routing& routing = *operation.making;
  Kernels& kernels = context_.kernels;
  const Work& work = operation.work;
  const bool alone = routing.shape.ranks() == 1;
  if (!alone || context_.options.static_shapes) {
    routing.exports = context_.options.allocator({routing.tokens, routing.export_width()}, kInt32);
  }
  RouteArgs route{};
  route.shape = context_.shape;
  route.tokens = routing.tokens;
  route.ids = choices(selection.ids);
  route.weights = choices(selection.weights);
  route.experts = context_.shape.placement.experts;
  route.scratch = work.scratch;
  route.slots = work.slots;
  route.counts = work.counts;
  route.first_bad = outbox.first_bad;
  if (routing.seating) {
    if (routing.seating->has_copies()) kernels.route(route, stream);
    route.shape = routing.device_shape();
    route.first_copy = routing.seating->first_copy();
    route.copies = routing.seating->copies();
  }
  route.legs = routing.by_legs ? legs(routing) : nullptr;
  route.leg_rows = work.leg_rows;
  route.exports = alone ? nullptr : as<std::int32_t>(routing.exports);
  route.posted_slots = routing.by_legs ? nullptr : outbox.slots;
  route.posted_counts = outbox.counts;
  kernels.route(route, stream);
  if (routing.by_legs) {
    const std::int64_t bytes = routing.shape.top_k * std::int64_t{sizeof(Slot)};
    const Plane slots{kUInt8, bytes, reinterpret_cast<std::byte*>(work.slots), bytes, 0};
    kernels.spread(exporting(routing, slots, reinterpret_cast<std::byte*>(outbox.slots), bytes),
                   stream);
  }

  if (!operation.quantises) {
    send_rows(operation, outbox, stream);
    return;
  }
  Cargo& cargo = operation.cargo;
  Cargo input;
  input.add(selection.x);
  kernels.quantise({exporting(routing, input.planes[0], outbox.rows, cargo.stride),
                    selection.x.dtype, selection.power_of_two, cargo.planes[1].at, work.quantised},
                   stream);
  for (Plane& plane : cargo.planes) {
    plane.data = work.quantised + plane.at;
    plane.stride = cargo.stride;
  }
}

void Steps::send_rows(const Operation& operation, const Outbox& outbox, Stream stream) const {
  if (context_.shape.ranks() == 1) return;
  for (const Plane& plane : operation.cargo.planes) {
    context_.kernels.spread(
        exporting(*operation.routing, plane, outbox.rows, operation.cargo.stride), stream);
  }
}

SumArgs Steps::summing(const Operation& operation, const Plane& plane, const Peer* peers) {
  SumArgs args{};
  args.sources = sources(operation, plane, peers);
  args.width = operation.routing->shape.top_k;
  args.weighted = operation.weighted && plane.at == 0;
  args.dtype = plane.dtype;
  args.out_stride = operation.cargo.stride;
  args.row_bytes = plane.bytes();
  return args;
}

void Steps::send_replies(const Operation& operation, const Outbox& outbox, Stream stream) const {
  const Routing& routing = *operation.routing;
  for (const Plane& plane : operation.cargo.planes) {
    SumArgs args = summing(operation, plane, nullptr);
    args.terms = routing.parts().replies;
    args.width = routing.shape.reply_width();
    args.out = offset(outbox.rows, plane.at);
    args.out_rows = routing.census.replies_out;
    args.live = outbox.live;
    args.run = outbox.run;
    context_.kernels.sum(args, stream);
  }
}

void Steps::add_relays(const Operation& operation, const Peer* peers, std::byte* out,
                       Stream stream) const {
  for (const Plane& plane : operation.cargo.planes) {
    SumArgs args = summing(operation, plane, peers);
    args.terms = operation.routing->parts().relays;
    args.out = out + plane.at;
    args.out_rows = operation.routing->census.relays;
    context_.kernels.sum(args, stream);
  }
}

void Steps::add_totals(Operation& operation, const Peer* peers, Stream stream) const {
  const Routing& routing = *operation.routing;
  for (const Plane& plane : operation.cargo.planes) {
    const Tensor& out = operation.outcome.planes.emplace_back(
        operation.extra && plane.at == 0
            ? Tensor{*operation.extra, nullptr}
            : context_.options.allocator({routing.tokens, plane.columns}, plane.dtype));
    SumArgs args = summing(operation, plane, peers);
    args.terms = routing.parts().totals;
    args.out = as<std::byte>(out);
    args.out_stride = out.strides[0] * plane.dtype.bytes();
    args.out_rows = routing.tokens;
    args.broken = operation.broken;
    context_.kernels.sum(args, stream);
  }
}

void Steps::resolve(Operation& operation, Stream stream) const {
  const Routing& routing = *operation.routing;
  const Allocator& allocate = context_.options.allocator;
  const int local = routing.shape.local();
  Outcome& out = operation.outcome;
  out.routing = operation.routing;
  out.offsets = allocate({local + 1}, kInt32);
  out.counts = allocate({local}, kInt32);
  out.weights = allocate({routing.census.rows}, kFloat32);
  if (operation.with_slots) out.slots = allocate({routing.census.rows}, kInt32);
  const Lists lists = routing.parts();
  const bool summed = routing.relayed && !routing.shape.invariant;
  const ResolveArgs args{.shape = routing.device_shape(),
                         .arrivals = routing.arrivals(),
                         .tokens = routing.tokens,
                         .tables = routing.tables(),
                         .legs = legs(routing),
                         .neighbours = context_.hosts().neighbours(routing.shape.rank),
                         .leg_rows = summed ? operation.work.leg_rows : nullptr,
                         .targets = lists.targets,
                         .replies = lists.replies,
                         .relays = lists.relays,
                         .totals = lists.totals,
                         .weights = lists.weights,
                         .batch_weights = as<float>(out.weights),
                         .batch_slots = as<std::int32_t>(out.slots),
                         .batch_offsets = as<std::int32_t>(out.offsets),
                         .batch_counts = as<std::int32_t>(out.counts)};
  context_.kernels.resolve(args, resolve_items(args, local), stream);
}

void Steps::receive_rows(Operation& operation, const Peer* peers, Stream stream) const {
  const Routing& routing = *operation.routing;
  const Allocator& allocate = context_.options.allocator;
  const std::int64_t rows = routing.census.rows;
  const Lists lists = routing.parts();
  Outcome& out = operation.outcome;
  const auto& others = operation.extra;
  if (others) out.weights = allocate({rows}, kFloat32);
  for (const Plane& plane : operation.cargo.planes) {
    const Tensor& result = out.planes.emplace_back(allocate({rows, plane.columns}, plane.dtype));
    const SpreadArgs args{.sources = sources(operation, plane, peers),
                          .ranks = routing.shape.ranks(),
                          .arrivals = routing.arrivals(),
                          .targets = lists.targets,
                          .width = routing.shape.top_k,
                          .out = as<std::byte>(result),
                          .out_stride = plane.bytes(),
                          .out_rows = rows,
                          .row_bytes = plane.bytes()};
    if (operation.weighted && plane.at == 0) {
      context_.kernels.weigh(
          {args, plane.dtype, lists.weights, others ? as<std::byte>(*others) : nullptr,
           others ? others->strides[0] * plane.dtype.bytes() : 0, as<float>(out.weights)},
          stream);
    } else {
      context_.kernels.spread(args, stream);
    }
    const Tables tables = routing.tables();
    const int local = routing.shape.local();
    float* weights = plane.at == 0 ? as<float>(out.weights) : nullptr;
    if (routing.census.padded) {
      context_.kernels.pad({local, tables.offsets, tables.counts, args.out, plane.bytes(), weights},
                           stream);
    }
    if (operation.zeroes_tail && context_.options.static_shapes) {
      context_.kernels.pad(
          {1, tables.offsets + local, nullptr, args.out, plane.bytes(), weights, rows}, stream);
    }
  }
}

}  // namespace tokenferry::ep
