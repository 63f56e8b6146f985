#include "ep/torch/router.hpp"

#include <algorithm>
#include <utility>

#include "core/environment.hpp"
#include "ep/arguments.hpp"
#include "ep/dynamic_exchange.hpp"
#include "ep/parts.hpp"
#include "ep/resolve.hpp"
#include "ep/steps.hpp"
#include "ep/torch/plan_builder.hpp"
#include "ep/validation.hpp"

namespace tokenferry::ep {
namespace {

Shape shape_of(const ExpertGroupOptions& options, const Collective& collective) {
  check_options(options, 0, collective);
  return {{static_cast<int>(options.num_experts), collective.size()},
          collective.rank(),
          static_cast<int>(options.top_k),
          options.invariant};
}

fabric::Bootstrap bootstrap(Collective& collective, device::Backend& backend,
                            const ExpertGroupOptions& options, const Tuning& tuning,
                            const std::string& device) {
  fabric::Settings settings = shared_settings(options, 0);
  for (auto& [name, value] : settings) {
    if (name == "backend") value = "torch";
    if (name == "device") value = device;
  }
  auto bootstrap = fabric::handshake(
      collective, backend, {"ExpertGroup", settings, 1, options.timeout, false, tuning.host_name});
  bootstrap.boxes.clear();  // Headers travel on the collective.
  return bootstrap;
}

Header& header_of(PendingCall& pending) {
  return *reinterpret_cast<Header*>(pending.header.data());
}

template <class Item>
void add_part(std::vector<Collective::Part>& parts, int rank, std::span<Item> items) {
  if (!items.empty()) parts.push_back({rank, std::as_writable_bytes(items)});
}

}  // namespace

Router::Router(ExpertGroupOptions options, std::shared_ptr<Collective> collective, Tuning tuning,
               DeviceInfo device)
    : options_(std::move(options)),
      device_(std::move(device)),
      shape_(shape_of(options_, *collective)),
      collective_(std::move(collective)),
      backend_(device::open_cpu()),
      kernels_(cpu_kernels(1)),
      bootstrap_(bootstrap(*collective_, *backend_, options_, tuning, device_.kind())),
      tracer_({concat(std::hex, bootstrap_.id), shape_.rank, hosts_.members(), device_.device,
               options_.num_experts, device_.through_host}),
      destinations_(destination_table(hosts_, shape_.rank)),
      copy_bytes_(environment::copy_bytes()),
      tuning_(std::move(tuning)),
      counts_(options_.num_experts) {
  if (shape_.ranks() > 1 && collective_->connect() != DeviceKind::cpu) {
    throw Error("ExpertGroup: routing on the host needs a collective for host memory");
  }
}

const std::int32_t* Router::destinations(bool relayed) const {
  return &destinations_[relayed ? shape_.ranks() : 0];
}

std::shared_ptr<PendingCall> Router::dispatch(const DispatchRequest& request) const {
  check_dispatch(options_, request);
  observe::admit("dispatch");
  auto pending = std::make_shared<PendingCall>();
  pending->name = "dispatch";
  pending->parts = request.parts;
  pending->routing = pending->new_routing = pending->gather_plan = std::make_shared<GatherPlan>();
  if (request.fp8) {
    pending->payload = Payload::fp8(options_.hidden);
  } else {
    pending->payload.add(request.x);
  }
  Routing& routing = *pending->new_routing;
  routing.group = identity_;
  routing.placement_map = request.placement_map;
  routing.shape = shape_;
  if (request.placement_map) routing.shape.placement = request.placement_map->on_host();
  routing.tokens = request.x.shape[0];
  routing.by_destination = true;
  tracer_.start(*pending);
  const std::scoped_lock lock(mutex_);
  routing.relayed = hosts_.count() > 1 && tuning_.choice_for(routing.tokens).relay;
  return pending;
}

std::shared_ptr<PendingCall> Router::follow(Call call, const Followup& request) const {
  auto pending = std::make_shared<PendingCall>();
  pending->name = call == Call::combine ? "combine" : "dispatch";
  if (!request.routing || request.routing->group != identity_) {
    refuse(pending->name, "batch must come from this group's dispatch");
  }
  check_followup(options_, pending->name, call, request);
  pending->call = call;
  pending->weighted = request.weighted;
  pending->routing = request.routing;
  for (const TensorView& plane : request.planes) pending->payload.add(plane);
  tracer_.start(*pending);
  return pending;
}

void Router::route(PendingCall& pending, const TensorView& ids, const TensorView& weights) const {
  const Routing& routing = *pending.routing;
  pending.header.resize(DynamicExchange::header_bytes(shape_));
  pending.slots.resize(routing.tokens * shape_.top_k);
  pending.destination_rows.resize(pending.slots.size());
  std::vector<std::int32_t> exports(routing.export_rows());
  RouteArgs args{};
  args.shape = shape_;
  args.tokens = routing.tokens;
  args.ids = {ids.data, ids.dtype, ids.strides[0], ids.strides[1]};
  args.weights = {weights.data, weights.dtype, weights.strides[0], weights.strides[1]};
  args.experts = shape_.placement.experts;
  args.slots = pending.slots.data();
  args.counts = reinterpret_cast<std::int32_t*>(&header_of(pending) + 1);
  args.first_bad = &pending.first_bad;
  if (routing.placement_map) {
    if (routing.placement_map->has_copies()) kernels_->route(args, {});
    args.shape = routing.shape;
    args.first_copy = routing.placement_map->first_copy();
    args.copies = routing.placement_map->copies();
  }
  args.destinations = destinations(routing.relayed);
  args.destination_rows = pending.destination_rows.data();
  args.exports = exports.data();
  kernels_->route(args, {});

  pending.by_destination.resize(
      rows_before_destination(routing.shape, header_of(pending), shape_.ranks() - 1));
  const int width = routing.export_width();
  for (std::int32_t token = 0; token < routing.tokens; ++token) {
    const std::int32_t* rows = exports.data() + (std::int64_t{token} * width);
    for (int i = 0; i < width && rows[i] >= 0; ++i) pending.by_destination[rows[i]] = token;
  }
}

void Router::check_ids(const PendingCall& pending) const {
  const auto& header = *reinterpret_cast<const Header*>(pending.header.data());
  if (header.counts()[pending.routing->shape.bad_bin()] > 0) refuse_id(options_, pending.first_bad);
}

void Router::all_to_all(const Parts& sends, const Parts& receives) {
  if (sends.empty() && receives.empty()) return;
  try {
    collective_->start_all_to_all(sends, receives, {});
    collective_->finish_all_to_all();
  } catch (...) {
    collective_->disconnect();  // The parts' memory is about to go.
    throw;
  }
}

void Router::agree(PendingCall& pending) {
  const Routing& routing = *pending.routing;
  // One size for all, even from ranks that have made another call.
  const std::int64_t size = DynamicExchange::header_bytes(shape_);
  pending.header.resize(size);
  header_of(pending) = {
      .batch = pending.new_routing ? batches_ + 1 : routing.batch,
      .placement_map = routing.placement_map ? routing.placement_map->fingerprint() : 0,
      .format = pending.payload.format,
      .call = pending.call,
      .weighted = static_cast<std::uint8_t>(pending.weighted),
      .by_destination = 1,
      .relayed = static_cast<std::uint8_t>(routing.relayed),
      .packs = 0,
      .parts = static_cast<std::int16_t>(pending.parts),
      .waited = waited_.count()};
  std::vector<std::byte> gathered(size * shape_.ranks());
  std::vector<const Header*> headers(shape_.ranks(), &header_of(pending));
  Parts sends;
  Parts receives;
  for (int rank = 0; rank < shape_.ranks(); ++rank) {
    if (rank == shape_.rank) continue;
    sends.push_back({rank, pending.header});
    receives.push_back({rank, std::span(gathered).subspan(rank * size, size)});
    headers[rank] = reinterpret_cast<const Header*>(&gathered[rank * size]);
  }
  const auto posted = observe::Clock::now();
  all_to_all(sends, receives);
  waited_ = observe::Clock::now() - posted;
  if (pending.trace) TorchTracer::agreed(*pending.trace, headers, posted, waited_);
  check_same_call(pending.name, headers);
  try {
    if (pending.new_routing) plan(pending, headers);
  } catch (const IntegrityError&) {
    observe::post_refusal(pending.name);
    throw;
  }
  if (pending.to_experts()) return;
  const std::scoped_lock lock(mutex_);
  stats_.replies_sent += routing.layout.replies_out + routing.layout.relays;
  stats_.replies_received += routing.layout.replies_in;
}

std::vector<std::vector<Slot>> Router::exchange_slots(const PendingCall& pending, Headers headers) {
  const Routing& routing = *pending.routing;
  const int self = shape_.rank;
  const int top_k = shape_.top_k;
  std::vector<Slot> outbox;
  outbox.reserve(pending.by_destination.size() * top_k);
  for (const std::int64_t token : pending.by_destination) {
    const auto first = pending.slots.begin() + (token * top_k);
    outbox.insert(outbox.end(), first, first + top_k);
  }
  std::vector<std::vector<Slot>> slots(shape_.ranks());
  Parts sends;
  Parts receives;
  Parts passed_on;
  Parts passed_in;
  for (int rank = 0; rank < shape_.ranks(); ++rank) {
    if (rank == self) continue;
    const Run run = run_for(routing.shape, hosts_, *headers[self], rank);
    add_part(sends, rank, std::span(outbox).subspan(run.first * top_k, run.rows * top_k));
    const Run& source = routing.layout.dispatch.sources[rank];
    slots[rank].resize(source.rows * top_k);
    const std::span arriving(slots[rank]);
    if (source.rank != rank && source.rank != self) {
      add_part(passed_in, source.rank, arriving);
      continue;
    }
    add_part(receives, rank, arriving);
    if (source.rank != self || headers[rank]->relayed == 0) continue;
    for (const int neighbour : hosts_.around(self)) {
      if (neighbour != self) add_part(passed_on, neighbour, arriving);
    }
  }
  all_to_all(sends, receives);
  all_to_all(passed_on, passed_in);
  for (int origin = 0; origin < shape_.ranks(); ++origin) {
    if (hosts_.together(origin, self)) continue;
    const std::span<const int> host = hosts_.around(self);
    validate_slots(routing.shape, origin, *headers[origin], slots[origin],
                   headers[origin]->relayed != 0 ? host : std::span(&self, 1));
  }
  return slots;
}

void Router::plan(PendingCall& pending, Headers headers) {
  GatherPlan& gather_plan = *pending.gather_plan;
  const Shape& shape = gather_plan.shape;
  for (int rank = 0; rank < shape.ranks(); ++rank) {
    validate_header(shape, options_.max_tokens, rank, *headers[rank]);
  }
  check_ids(pending);
  check_dispatch_headers(shape, options_.expert_alignment, headers);
  std::vector<std::byte> block;
  gather_plan.layout = compute_layout(shape, hosts_, options_.expert_alignment, headers, block);
  gather_plan.batch = ++batches_;
  const auto slots = exchange_slots(pending, headers);
  const Tables tables(shape, block.data());
  for (int rank = 0; rank < shape.ranks(); ++rank) {
    tables.peers[rank].slots = rank == shape.rank ? pending.slots.data() : slots[rank].data();
  }

  const DispatchLayout& layout = gather_plan.layout;
  const auto terms = [](std::int64_t count) { return std::vector<Term>(count); };
  std::vector<std::int32_t> targets(gather_plan.arrivals() * shape.top_k);
  auto replies = terms(layout.replies_out * shape.reply_width());
  auto relays = terms(layout.relays * shape.top_k);
  auto totals = terms(gather_plan.tokens * shape.top_k);
  std::vector<float> weights(layout.rows);
  std::vector<std::int32_t> batch_slots(layout.rows);
  const bool summed = gather_plan.relayed && !shape.invariant;
  const ResolveArgs args{.shape = shape,
                         .arrivals = gather_plan.arrivals(),
                         .tokens = gather_plan.tokens,
                         .tables = tables,
                         .destinations = destinations(gather_plan.relayed),
                         .neighbours = hosts_.neighbours(shape.rank),
                         .destination_rows = summed ? pending.destination_rows.data() : nullptr,
                         .targets = targets.data(),
                         .replies = replies.data(),
                         .relays = relays.data(),
                         .totals = totals.data(),
                         .weights = weights.data(),
                         .batch_weights = weights.data(),
                         .batch_slots = batch_slots.data(),
                         .batch_offsets = tables.offsets,
                         .batch_counts = tables.counts};
  ReceiveArgs lists_only{};
  lists_only.lists = args;
  lists_only.resolves = true;
  kernels_->receive(lists_only, {});
  build_gather_plan({hosts_, headers, args, pending.by_destination, device_.tile_terms},
                    gather_plan);

  if (pending.trace) record_slots(gather_plan, headers, options_.num_experts, *pending.trace);
  const std::scoped_lock lock(mutex_);
  add_slots(gather_plan, headers, counts_);
}

std::shared_ptr<const PlacementMap> Router::map_placement(
    const std::vector<std::vector<std::int64_t>>& placement) const {
  return std::make_shared<PlacementMap>(placement, shape_, *backend_, *kernels_, options_.timeout);
}

int Router::parts(std::int64_t tokens) const {
  return PartRule{options_.hidden * options_.dtype.bytes(), device_.kind() != "cpu",
                  hosts_.count() > 1, copy_bytes_}
      .parts(shape_, tokens);
}

void Router::choose(std::vector<Choice> choices) {
  const std::scoped_lock lock(mutex_);
  tuning_.choices = std::move(choices);
}

std::vector<std::int64_t> Router::expert_counts(bool reset) {
  const std::scoped_lock lock(mutex_);
  return reset ? std::exchange(counts_, std::vector<std::int64_t>(counts_.size())) : counts_;
}

ExpertGroupStats Router::stats() {
  const std::scoped_lock lock(mutex_);
  return stats_;
}

}  // namespace tokenferry::ep
