#include "ep/launches.hpp"

#include <algorithm>
#include <span>

namespace tokenferry::ep {
namespace {

Choices choices(const TensorView& tensor) {
  return {tensor.data, tensor.dtype, tensor.strides[0], tensor.strides[1]};
}

template <class Item>
Item* as(const TensorView& tensor) {
  return static_cast<Item*>(tensor.data);
}

Planes planes_of(const Operation& operation, std::span<const Plane> from, const Peer* peers) {
  Planes planes{0, {}, operation.routing->shape.rank, peers, operation.payload.stride};
  for (const Plane& plane : from.first(std::min<std::size_t>(from.size(), Planes::kMost))) {
    planes.items[planes.count++] = {plane.dtype,  plane.bytes(), plane.at, plane.data,
                                    plane.stride, nullptr,       0};
  }
  return planes;
}

/// Calls `launch` with as many of the call's planes as a kernel takes, and the first one's index.
template <class Launch>
void each_launch(const Operation& operation, const Peer* peers, const Launch& launch) {
  const std::span planes = operation.payload.planes;
  for (std::size_t first = 0; first < planes.size(); first += Planes::kMost) {
    launch(planes_of(operation, planes.subspan(first), peers), first);
  }
}

Planes into(Planes planes, std::span<const Tensor> results) {
  for (int i = 0; i < planes.count; ++i) {
    planes.items[i].out = as<std::byte>(results[i]);
    planes.items[i].out_stride = results[i].strides[0] * results[i].dtype.bytes();
  }
  return planes;
}

/// Without the planes.
SendArgs sending(const Operation& operation, std::byte* outbox) {
  const Routing& routing = *operation.routing;
  SendArgs args{};
  args.tokens = routing.tokens;
  args.outbox = outbox;
  args.outbox_rows = routing.export_rows();
  args.exports = as<std::int32_t>(routing.exports);
  args.width = routing.export_width();
  args.signals = operation.signals;
  return args;
}

}  // namespace

std::vector<std::int32_t> destination_table(const plan::Hosts& hosts, int self) {
  std::vector<std::int32_t> destinations;
  for (const bool relayed : {false, true}) {
    for (int owner = 0; owner < hosts.ranks(); ++owner) {
      const bool passed_on = relayed && !hosts.together(self, owner);
      destinations.push_back(
          hosts.send_order(self, passed_on ? hosts.gateway(self, owner) : owner));
    }
  }
  return destinations;
}

Launches::Launches(const Context& context) : context_(context) {
  const auto destinations = destination_table(context.hosts(), context.shape.rank);
  const auto bytes = std::ssize(std::as_bytes(std::span(destinations)));
  destinations_ = context.backend().allocate(bytes);
  const auto stream = context.backend().make_stream();
  context.kernels.upload({destinations_.get(), destinations.data(), bytes}, {stream.get()});
  context.backend().finish(Stream{stream.get()}, context.fabric.device_timeout());
}

const std::int32_t* Launches::destinations(const Routing& routing) const {
  return reinterpret_cast<const std::int32_t*>(destinations_.get()) +
         (routing.relayed ? routing.shape.ranks() : 0);
}

void Launches::send_tokens(Operation& operation, const DispatchRequest& request,
                           const Outbox& outbox, Stream stream) const {
  Routing& routing = *operation.new_routing;
  const Work& work = operation.work;
  if (routing.shape.ranks() > 1 || context_.options.static_shapes) {
    routing.exports = context_.allocate_routing({routing.tokens, routing.export_width()}, kInt32);
  }
  SendArgs args = sending(operation, outbox.rows);
  args.route = routing_arguments(operation, request, outbox);
  args.routes = context_.options.static_shapes;
  if (!args.routes) route(operation, args.route, outbox, stream);
  if (operation.quantises || operation.padded) args.own = work.own_rows;

  Payload& payload = operation.payload;
  if (operation.quantises) {
    Payload input;
    input.add(request.x);
    args.quantises = true;
    args.int8 = request.int8;
    args.power_of_two = request.power_of_two;
    args.scales_at = payload.planes[1].at;
    args.planes = planes_of(operation, input.planes, nullptr);
  } else {
    args.planes = planes_of(operation, payload.planes, nullptr);
  }
  if (args.routes || args.own != nullptr || args.outbox != nullptr) {
    context_.kernels.send(args, stream);
  }
  if (args.own == nullptr) return;
  for (Plane& plane : payload.planes) {
    plane.data = args.own + plane.at;
    plane.stride = payload.stride;
  }
}

RouteArgs Launches::routing_arguments(const Operation& operation, const DispatchRequest& request,
                                      const Outbox& outbox) const {
  const Routing& routing = *operation.routing;
  RouteArgs args{};
  args.shape = context_.shape;
  args.tokens = routing.tokens;
  args.ids = choices(request.ids);
  args.weights = choices(request.weights);
  args.merges_repeats = operation.padded.has_value();
  args.experts = context_.shape.placement.experts;
  args.scratch = operation.work.scratch;
  args.slots = operation.work.slots;
  args.counts = operation.work.counts;
  args.exports = routing.shape.ranks() == 1 ? nullptr : as<std::int32_t>(routing.exports);
  args.first_bad = outbox.first_bad;
  return args;
}

void Launches::route(const Operation& operation, RouteArgs args, const Outbox& outbox,
                     Stream stream) const {
  const Routing& routing = *operation.routing;
  routing.apply_placement(args, context_.kernels, stream);
  args.destinations = routing.by_destination ? destinations(routing) : nullptr;
  args.destination_rows = operation.work.destination_rows;
  args.posted_slots = routing.by_destination ? nullptr : outbox.slots;
  args.posted_counts = outbox.counts;
  context_.kernels.route(args, stream);
  if (routing.by_destination) {
    const std::int64_t bytes = routing.shape.top_k * std::int64_t{sizeof(Slot)};
    const Plane slots{kUInt8, bytes, reinterpret_cast<std::byte*>(args.slots), bytes, 0};
    SendArgs send = sending(operation, reinterpret_cast<std::byte*>(outbox.slots));
    send.planes = planes_of(operation, {&slots, 1}, nullptr);
    send.planes.sent_stride = bytes;
    context_.kernels.send(send, stream);
  }
  // The hosts can exchange the counts while the rows are written.
  context_.backend().record(*outbox.routed, stream);
}

void Launches::send_rows(const Operation& operation, const Outbox& outbox, Stream stream) const {
  if (context_.shape.ranks() == 1) return;
  SendArgs args = sending(operation, outbox.rows);
  args.totals = operation.routing->parts().totals;
  args.route.shape = context_.shape;
  each_launch(operation, nullptr, [&](const Planes& planes, std::size_t /*first*/) {
    args.planes = planes;
    context_.kernels.send(args, stream);
  });
}

void Launches::sum_into(const Operation& operation, SumArgs args, const Peer* peers, std::byte* out,
                        Stream stream) const {
  each_launch(operation, peers, [&](const Planes& planes, std::size_t first) {
    args.planes = planes;
    args.weighted = operation.weighted && first == 0;
    for (PlaneArgs& plane : std::span(args.planes.items, planes.count)) {
      plane.out = out != nullptr ? out + plane.at : nullptr;
      plane.out_stride = planes.sent_stride;
    }
    context_.kernels.sum(args, stream);
  });
}

void Launches::send_replies(Operation& operation, const Outbox& outbox, Stream stream) const {
  const Routing& routing = *operation.routing;
  SumArgs args{};
  args.terms = routing.parts().replies;
  args.width = routing.shape.reply_width();
  args.lists = routing.layout.replies_out;
  args.live = outbox.live;
  args.run = outbox.run;
  args.signals = operation.signals;
  if (const auto& late = operation.late_weights) {
    operation.totals = outbox.weighted_terms;
    args.late = {routing.tokens,         routing.shape.top_k,    choices(late->ids),
                 choices(late->weights), routing.parts().totals, outbox.weighted_terms};
  }
  sum_into(operation, args, nullptr, outbox.rows, stream);
}

void Launches::add_relays(const Operation& operation, const Peer* peers, std::byte* out,
                          Stream stream) const {
  SumArgs args{};
  args.terms = operation.routing->parts().relays;
  args.width = operation.routing->shape.top_k;
  args.lists = operation.routing->layout.relays;
  sum_into(operation, args, peers, out, stream);
}

void Launches::add_totals(Operation& operation, const Peer* peers, Stream stream) const {
  const Routing& routing = *operation.routing;
  auto& results = operation.outcome.planes;
  for (const Plane& plane : operation.payload.planes) {
    results.push_back(
        operation.extra && plane.at == 0
            ? Tensor{*operation.extra, nullptr}
            : context_.options.allocator({routing.tokens, plane.columns}, plane.dtype));
  }
  SumArgs args{};
  args.terms = operation.totals != nullptr ? operation.totals : routing.parts().totals;
  args.width = routing.shape.top_k;
  args.lists = routing.tokens;
  args.signals = operation.signals;
  each_launch(operation, peers, [&](const Planes& planes, std::size_t first) {
    args.planes = into(planes, std::span(results).subspan(first));
    args.weighted = operation.weighted && first == 0;
    context_.kernels.sum(args, stream);
  });
  operation.received = true;
}

void Launches::allocate_batch(Operation& operation) const {
  const Allocator& allocate = context_.options.allocator;
  const std::int64_t rows = operation.routing->layout.rows;
  const auto& padded = operation.padded;
  Outcome& out = operation.outcome;
  if (operation.new_routing || operation.extra) out.weights = allocate({rows}, kFloat32);
  if (padded) {
    out.planes = {{padded->rows, nullptr}};
    if (padded->scales) out.planes.push_back({*padded->scales, nullptr});
  } else {
    for (const Plane& plane : operation.payload.planes) {
      out.planes.push_back(allocate({rows, plane.columns}, plane.dtype));
    }
  }
  if (!operation.new_routing) return;
  const int local = operation.routing->shape.local();
  out.routing = operation.routing;
  out.offsets = allocate({local + 1}, kInt32);
  out.counts = padded ? Tensor{padded->counts, nullptr} : allocate({local}, kInt32);
  if (operation.with_slots) out.slots = allocate({rows}, kInt32);
}

void Launches::receive_rows(Operation& operation, const Peer* peers, Stream stream) const {
  allocate_batch(operation);
  const Routing& routing = *operation.routing;
  const Outcome& out = operation.outcome;
  ReceiveArgs args{};
  args.lists = routing.resolve_args(as<std::byte>(routing.lists), context_.hosts(),
                                    destinations(routing), operation.work.destination_rows);
  args.lists.batch_weights = as<float>(out.weights);
  args.lists.batch_slots = as<std::int32_t>(out.slots);
  args.lists.batch_offsets = as<std::int32_t>(out.offsets);
  args.lists.batch_counts = as<std::int32_t>(out.counts);
  args.rows = routing.layout.rows;
  args.zeroes_padding = routing.layout.padded;
  args.zeroes_tail = operation.zeroes_tail && context_.options.static_shapes;
  args.signals = operation.signals;
  if (const auto& others = operation.extra) {
    args.others = as<std::byte>(*others);
    args.other_stride = others->strides[0] * others->dtype.bytes();
  }
  if (const auto& padded = operation.padded) {
    args.padded = {static_cast<int>(context_.tuning.expert_rows),
                   padded->scales && padded->scales->dtype == kInt32,
                   padded->running_counts ? choices(*padded->running_counts) : Choices{}};
  }
  each_launch(operation, peers, [&](const Planes& planes, std::size_t first) {
    args.planes = into(planes, std::span(out.planes).subspan(first));
    args.resolves = operation.new_routing && first == 0;
    args.weighted = operation.weighted && first == 0;
    args.row_values = first == 0 ? as<float>(out.weights) : nullptr;
    context_.kernels.receive(args, stream);
  });
  operation.received = true;
}

}  // namespace tokenferry::ep
