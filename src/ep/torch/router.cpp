#include "ep/torch/router.hpp"

#include <algorithm>
#include <utility>

#include "core/environment.hpp"
#include "ep/arguments.hpp"
#include "ep/launches.hpp"
#include "ep/parts.hpp"
#include "ep/torch/plan_builder.hpp"
#include "ep/validation.hpp"
#include "fabric/network/wire.hpp"

namespace tokenferry::ep {
namespace {

fabric::Bootstrap bootstrap(Collective& collective, device::Backend& backend,
                            const ExpertGroupOptions& options, const Tuning& tuning,
                            const std::string& device) {
  fabric::Settings settings = shared_settings(options, 0);
  for (auto& [name, value] : settings) {
    if (name == "backend") value = "torch";
    if (name == "device") value = device;
  }
  auto bootstrap = fabric::handshake(collective, backend,
                                     {"ExpertGroup", settings, 1, options.timeout,
                                      options.credentials.has_value(), tuning.host_name});
  bootstrap.boxes.clear();  // Headers travel on the collective.
  return bootstrap;
}

template <class Item>
void add_part(std::vector<Collective::Part>& parts, int rank, std::span<Item> items) {
  if (!items.empty()) parts.push_back({rank, std::as_writable_bytes(items)});
}

std::vector<fabric::PeerRows> rows_of(const Router::Parts& parts) {
  std::vector<fabric::PeerRows> rows;
  for (const auto& [rank, bytes] : parts)
    rows.push_back({rank, bytes.data(), std::ssize(bytes), kUInt8});
  return rows;
}

}  // namespace

PendingCall::~PendingCall() {
  // A call whose rows never arrived leaves no trace. One that nobody waited for does.
  if (trace && !trace->received.empty()) tracer->finished(*this, {});
}

void PendingCall::arrived(const GatherPlan& plan, Seconds network, std::int64_t network_bytes) {
  if (!trace) return;
  std::int64_t row_bytes = 0;
  for (const Plane& plane : payload.planes) row_bytes += plane.bytes();
  trace->received.resize(plan.shape.ranks());
  for (const Hop& hop : (to_experts() ? plan.out : plan.back).hops) {
    for (int rank = 0; rank < plan.shape.ranks(); ++rank) {
      trace->received[rank] += hop.received[rank] * row_bytes;
    }
  }
  trace->network = network;
  trace->network_bytes = network_bytes;
  trace->arrived = {observe::Clock::now()};
}

Router::Router(ExpertGroupOptions options, std::shared_ptr<Collective> collective, Tuning tuning,
               DeviceInfo device)
    : options_(std::move(options)),
      device_(std::move(device)),
      shape_(checked_shape(options_, 0, *collective)),
      collective_(std::move(collective)),
      backend_(device::open_cpu()),
      kernels_(cpu_kernels(1)),
      bootstrap_(bootstrap(*collective_, *backend_, options_, tuning, device_.kind())),
      tracer_(std::make_shared<Tracer>(
          observe::Group{concat(std::hex, bootstrap_.id), shape_.rank, hosts_.members(),
                         device_.device, options_.num_experts, device_.through_host},
          backend_)),
      agreement_(options_, shape_, hosts_, true),
      destinations_(destination_table(hosts_, shape_.rank)),
      copy_bytes_(environment::copy_bytes()),
      tuning_(std::move(tuning)) {
  if (shape_.ranks() == 1) return;
  if (bootstrap_.sealed) {
    const int threads = environment::threads(hosts_.neighbours(shape_.rank) + 1);
    try {
      sealed_ = std::make_unique<fabric::Network>(
          operation_, collective_, backend_, fabric::cpu_coder(threads),
          fabric::NetworkOptions{.credentials = options_.credentials,
                                 .timeout = options_.timeout,
                                 .cipher = record::Cipher::aes256_gcm});
      confirm_hosts();
    } catch (const Error&) {
      observe::post_refusal(operation_);
      throw;
    }
  } else if (collective_->connect() != DeviceKind::cpu) {
    throw Error("ExpertGroup: routing on the host needs a collective for host memory");
  }
}

void Router::confirm_hosts() {
  std::vector<fabric::Text> names(shape_.ranks());
  const auto [sends, receives] =
      fabric::all_gather_parts(shape_.rank, std::as_bytes(std::span(&bootstrap_.own_host, 1)),
                               std::as_writable_bytes(std::span(names)));
  all_to_all(sends, receives);
  for (const int rank : hosts_.around(shape_.rank)) {
    if (names[rank].str() == bootstrap_.own_host.str()) continue;
    throw IntegrityError(
        concat(operation_, ": rank ", rank,
               " is on another host, but an altered handshake put it on this one"));
  }
}

void Router::close() {
  if (sealed_) sealed_->close();
}

const std::int32_t* Router::destinations(bool relayed) const {
  return &destinations_[relayed ? shape_.ranks() : 0];
}

std::shared_ptr<PendingCall> Router::dispatch(const DispatchRequest& request) const {
  auto pending = std::make_shared<PendingCall>(tracer_, shape_);
  pending->new_routing = pending->gather_plan = std::make_shared<GatherPlan>();
  Routing& routing = *pending->new_routing;
  routing.group = identity_;
  routing.shape = shape_;
  routing.by_destination = true;
  read_dispatch(options_, request, *pending);
  observe::admit("dispatch");
  tracer_->start(*pending, {});
  const std::scoped_lock lock(tuning_mutex_);
  routing.relayed = hosts_.count() > 1 && tuning_.choice_for(routing.tokens).relay;
  return pending;
}

std::shared_ptr<PendingCall> Router::follow(Call call, const Followup& request) const {
  auto pending = std::make_shared<PendingCall>(tracer_, shape_);
  read_followup(options_, identity_.get(), call, request, *pending);
  tracer_->start(*pending, {});
  return pending;
}

void Router::route(PendingCall& pending, const TensorView& ids, const TensorView& weights) const {
  const Routing& routing = *pending.routing;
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
  args.counts = reinterpret_cast<std::int32_t*>(&pending.header() + 1);
  args.first_bad = &pending.first_bad;
  routing.apply_placement(args, *kernels_, {});
  args.destinations = destinations(routing.relayed);
  args.destination_rows = pending.destination_rows.data();
  args.exports = exports.data();
  kernels_->route(args, {});

  pending.by_destination.resize(
      rows_before_destination(routing.shape, pending.header(), shape_.ranks() - 1));
  const int width = routing.export_width();
  for (std::int32_t token = 0; token < routing.tokens; ++token) {
    const std::int32_t* rows = exports.data() + (std::int64_t{token} * width);
    for (int i = 0; i < width && rows[i] >= 0; ++i) pending.by_destination[rows[i]] = token;
  }
}

void Router::check_ids(PendingCall& pending) const {
  agreement_.check_ids(pending, pending.header(), pending.first_bad);
}

void Router::all_to_all(const Parts& sends, const Parts& receives) {
  if (sends.empty() && receives.empty()) return;
  if (sealed_) {
    sealed_->all_to_all(operation_, rows_of(sends), rows_of(receives), false, {});
    return;
  }
  try {
    collective_->start_all_to_all(sends, receives, {});
    collective_->finish_all_to_all();
  } catch (...) {
    collective_->disconnect();  // The parts' memory is about to go.
    throw;
  }
}

void Router::move_rows(const Parts& sends, const Parts& receives) try {
  all_to_all(sends, receives);
} catch (const IntegrityError&) {
  observe::post_refusal(operation_);
  throw;
}

void Router::agree(PendingCall& pending) try {
  operation_ = pending.name;
  agreement_.gather(pending, pending.header(), [&](auto mine, auto all) {
    const auto [sends, receives] = fabric::all_gather_parts(shape_.rank, mine, all);
    all_to_all(sends, receives);
  });
  std::vector<std::byte> tables;
  agreement_.check(pending, pending.first_bad, tables);
  if (pending.new_routing) plan(pending, tables);
  if (!pending.to_experts()) agreement_.count_replies(pending.routing->layout);
} catch (const IntegrityError&) {
  observe::post_refusal(pending.name);
  throw;
}

std::vector<std::vector<Slot>> Router::exchange_slots(const PendingCall& pending) {
  const Headers headers = agreement_.headers();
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
    validate_slots(routing.shape, origin, headers[origin]->counts(), slots[origin],
                   headers[origin]->relayed != 0 ? host : std::span(&self, 1));
  }
  return slots;
}

void Router::plan(PendingCall& pending, std::vector<std::byte>& block) {
  GatherPlan& gather_plan = *pending.gather_plan;
  const auto slots = exchange_slots(pending);
  block.resize(gather_plan.parts().bytes);
  std::vector<std::int32_t> batch_slots(gather_plan.layout.rows);
  ReceiveArgs lists_only{};
  lists_only.resolves = true;
  ResolveArgs& args = lists_only.lists;
  args = gather_plan.resolve_args(block.data(), hosts_, destinations(gather_plan.relayed),
                                  pending.destination_rows.data());
  args.batch_weights = args.weights;
  args.batch_slots = batch_slots.data();
  args.batch_offsets = args.tables.offsets;
  args.batch_counts = args.tables.counts;
  for (int rank = 0; rank < shape_.ranks(); ++rank) {
    args.tables.peers[rank].slots = (rank == shape_.rank ? pending.slots : slots[rank]).data();
  }
  kernels_->receive(lists_only, {});
  build_gather_plan(
      {hosts_, agreement_.headers(), args, pending.by_destination, device_.tile_terms},
      gather_plan);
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
  const std::scoped_lock lock(tuning_mutex_);
  tuning_.choices = std::move(choices);
}

}  // namespace tokenferry::ep
