#include "ep/hosted/router.hpp"

#include <algorithm>
#include <utility>

#include "core/environment.hpp"
#include "ep/arguments.hpp"
#include "ep/hosted/listing.hpp"
#include "ep/inspection.hpp"
#include "ep/parts.hpp"
#include "ep/resolve.hpp"
#include "ep/steps.hpp"
#include "ep/traded_carrier.hpp"

namespace tokenferry::ep {
namespace {

Shape shape_of(const ExpertGroupOptions& options, const Collective& collective) {
  check_options(options, 0, collective);
  return {{static_cast<int>(options.num_experts), collective.size()},
          collective.rank(),
          static_cast<int>(options.top_k),
          options.invariant};
}

fabric::Meeting meet(Collective& collective, device::Backend& backend,
                     const ExpertGroupOptions& options, const Tuning& tuning,
                     const std::string& device) {
  fabric::Settings settings = shared_settings(options, 0);
  for (auto& [name, value] : settings) {
    if (name == "backend") value = "torch";
    if (name == "device") value = device;
  }
  auto meeting = fabric::handshake(
      collective, backend, {"ExpertGroup", settings, 1, options.timeout, false, tuning.host_name});
  meeting.boxes.clear();  // Notes travel on the collective.
  return meeting;
}

Note& note_of(Errand& errand) { return *reinterpret_cast<Note*>(errand.note.data()); }

template <class Item>
void add_part(std::vector<Collective::Part>& parts, int rank, std::span<Item> items) {
  if (!items.empty()) parts.push_back({rank, std::as_writable_bytes(items)});
}

}  // namespace

Router::Router(ExpertGroupOptions options, std::shared_ptr<Collective> collective, Tuning tuning,
               Mover mover)
    : options_(std::move(options)),
      mover_(std::move(mover)),
      shape_(shape_of(options_, *collective)),
      collective_(std::move(collective)),
      backend_(device::open_cpu()),
      kernels_(cpu_kernels(1)),
      meeting_(meet(*collective_, *backend_, options_, tuning, mover_.kind())),
      reporter_({concat(std::hex, meeting_.id), shape_.rank, hosts_.members(), mover_.device,
                 options_.num_experts, mover_.through_host}),
      legs_(leg_table(hosts_, shape_.rank)),
      copy_bytes_(environment::copy_bytes()),
      tuning_(std::move(tuning)),
      counts_(options_.num_experts) {
  if (shape_.ranks() > 1 && collective_->connect() != DeviceKind::cpu) {
    throw Error("ExpertGroup: routing on the host needs a collective for host memory");
  }
}

const std::int32_t* Router::legs(bool relayed) const {
  return &legs_[relayed ? shape_.ranks() : 0];
}

std::shared_ptr<Errand> Router::dispatch(const DispatchRequest& request) const {
  check_dispatch(options_, request);
  observe::admit("dispatch");
  auto errand = std::make_shared<Errand>();
  errand->name = "dispatch";
  errand->parts = request.parts;
  errand->routing = errand->making = errand->itinerary = std::make_shared<Itinerary>();
  if (request.fp8) {
    errand->payload = Payload::fp8(options_.hidden);
  } else {
    errand->payload.add(request.x);
  }
  Routing& routing = *errand->making;
  routing.group = identity_;
  routing.seating = request.seating;
  routing.shape = shape_;
  if (request.seating) routing.shape.placement = request.seating->on_host();
  routing.tokens = request.x.shape[0];
  routing.by_legs = true;
  reporter_.start(*errand);
  const std::scoped_lock lock(mutex_);
  routing.relayed = hosts_.count() > 1 && tuning_.choice_for(routing.tokens).relay;
  return errand;
}

std::shared_ptr<Errand> Router::follow(Call call, const Followup& request) const {
  auto errand = std::make_shared<Errand>();
  errand->name = call == Call::combine ? "combine" : "dispatch";
  if (!request.routing || request.routing->group != identity_) {
    refuse(errand->name, "batch must come from this group's dispatch");
  }
  check_followup(options_, errand->name, call, request);
  errand->call = call;
  errand->weighted = request.weighted;
  errand->routing = request.routing;
  for (const TensorView& plane : request.planes) errand->payload.add(plane);
  reporter_.start(*errand);
  return errand;
}

void Router::route(Errand& errand, const TensorView& ids, const TensorView& weights) const {
  const Routing& routing = *errand.routing;
  errand.note.resize(TradedCarrier::note_bytes(shape_));
  errand.slots.resize(routing.tokens * shape_.top_k);
  errand.leg_rows.resize(errand.slots.size());
  std::vector<std::int32_t> exports(routing.export_rows());
  RouteArgs args{};
  args.shape = shape_;
  args.tokens = routing.tokens;
  args.ids = {ids.data, ids.dtype, ids.strides[0], ids.strides[1]};
  args.weights = {weights.data, weights.dtype, weights.strides[0], weights.strides[1]};
  args.experts = shape_.placement.experts;
  args.slots = errand.slots.data();
  args.counts = reinterpret_cast<std::int32_t*>(&note_of(errand) + 1);
  args.first_bad = &errand.first_bad;
  if (routing.seating) {
    if (routing.seating->has_copies()) kernels_->route(args, {});
    args.shape = routing.shape;
    args.first_copy = routing.seating->first_copy();
    args.copies = routing.seating->copies();
  }
  args.legs = legs(routing.relayed);
  args.leg_rows = errand.leg_rows.data();
  args.exports = exports.data();
  kernels_->route(args, {});

  errand.by_legs.resize(leg_rows_before(routing.shape, note_of(errand), shape_.ranks() - 1));
  const int width = routing.export_width();
  for (std::int32_t token = 0; token < routing.tokens; ++token) {
    const std::int32_t* rows = exports.data() + (std::int64_t{token} * width);
    for (int i = 0; i < width && rows[i] >= 0; ++i) errand.by_legs[rows[i]] = token;
  }
}

void Router::check_ids(const Errand& errand) const {
  const auto& note = *reinterpret_cast<const Note*>(errand.note.data());
  if (note.counts()[errand.routing->shape.bad_bin()] > 0) refuse_id(options_, errand.first_bad);
}

void Router::trade(const Parts& sends, const Parts& receives) {
  if (sends.empty() && receives.empty()) return;
  try {
    collective_->start_all_to_all(sends, receives, {});
    collective_->finish_all_to_all();
  } catch (...) {
    collective_->disconnect();  // The parts' memory is about to go.
    throw;
  }
}

void Router::agree(Errand& errand) {
  const Routing& routing = *errand.routing;
  // One size for all, even from ranks that have made another call.
  const std::int64_t size = TradedCarrier::note_bytes(shape_);
  errand.note.resize(size);
  note_of(errand) = {.batch = errand.making ? batches_ + 1 : routing.batch,
                     .seating = routing.seating ? routing.seating->fingerprint() : 0,
                     .format = errand.payload.format,
                     .call = errand.call,
                     .weighted = static_cast<std::uint8_t>(errand.weighted),
                     .by_legs = 1,
                     .relayed = static_cast<std::uint8_t>(routing.relayed),
                     .packs = 0,
                     .parts = static_cast<std::int16_t>(errand.parts),
                     .waited = waited_.count()};
  std::vector<std::byte> mail(size * shape_.ranks());
  std::vector<const Note*> notes(shape_.ranks(), &note_of(errand));
  Parts sends;
  Parts receives;
  for (int rank = 0; rank < shape_.ranks(); ++rank) {
    if (rank == shape_.rank) continue;
    sends.push_back({rank, errand.note});
    receives.push_back({rank, std::span(mail).subspan(rank * size, size)});
    notes[rank] = reinterpret_cast<const Note*>(&mail[rank * size]);
  }
  const auto posted = observe::Clock::now();
  trade(sends, receives);
  waited_ = observe::Clock::now() - posted;
  if (errand.account) Reporter::traded(*errand.account, notes, posted, waited_);
  check_same_call(errand.name, notes);
  try {
    if (errand.making) plan(errand, notes);
  } catch (const IntegrityError&) {
    observe::post_refusal(errand.name);
    throw;
  }
  if (errand.outward()) return;
  const std::scoped_lock lock(mutex_);
  stats_.replies_sent += routing.census.replies_out + routing.census.relays;
  stats_.replies_received += routing.census.replies_in;
}

std::vector<std::vector<Slot>> Router::trade_slots(const Errand& errand, Notes notes) {
  const Routing& routing = *errand.routing;
  const int self = shape_.rank;
  const int top_k = shape_.top_k;
  std::vector<Slot> outbox;
  outbox.reserve(errand.by_legs.size() * top_k);
  for (const std::int64_t token : errand.by_legs) {
    const auto first = errand.slots.begin() + (token * top_k);
    outbox.insert(outbox.end(), first, first + top_k);
  }
  std::vector<std::vector<Slot>> slots(shape_.ranks());
  Parts sends;
  Parts receives;
  Parts passed_on;
  Parts passed_in;
  for (int rank = 0; rank < shape_.ranks(); ++rank) {
    if (rank == self) continue;
    const Run leg = leg_to(routing.shape, hosts_, *notes[self], rank);
    add_part(sends, rank, std::span(outbox).subspan(leg.first * top_k, leg.rows * top_k));
    const Run& source = routing.census.outward.sources[rank];
    slots[rank].resize(source.rows * top_k);
    const std::span landing(slots[rank]);
    if (source.rank != rank && source.rank != self) {
      add_part(passed_in, source.rank, landing);
      continue;
    }
    add_part(receives, rank, landing);
    if (source.rank != self || notes[rank]->relayed == 0) continue;
    for (const int neighbour : hosts_.around(self)) {
      if (neighbour != self) add_part(passed_on, neighbour, landing);
    }
  }
  trade(sends, receives);
  trade(passed_on, passed_in);
  for (int origin = 0; origin < shape_.ranks(); ++origin) {
    if (hosts_.together(origin, self)) continue;
    const std::span<const int> host = hosts_.around(self);
    inspect_slots(routing.shape, origin, *notes[origin], slots[origin],
                  notes[origin]->relayed != 0 ? host : std::span(&self, 1));
  }
  return slots;
}

void Router::plan(Errand& errand, Notes notes) {
  Itinerary& itinerary = *errand.itinerary;
  const Shape& shape = itinerary.shape;
  for (int rank = 0; rank < shape.ranks(); ++rank) {
    inspect_note(shape, options_.max_tokens, rank, *notes[rank]);
  }
  check_ids(errand);
  check_dispatch_notes(shape, options_.expert_alignment, notes);
  std::vector<std::byte> block;
  itinerary.census = take_census(shape, hosts_, options_.expert_alignment, notes, block);
  itinerary.batch = ++batches_;
  const auto slots = trade_slots(errand, notes);
  const Tables tables(shape, block.data());
  for (int rank = 0; rank < shape.ranks(); ++rank) {
    tables.peers[rank].slots = rank == shape.rank ? errand.slots.data() : slots[rank].data();
  }

  const Census& census = itinerary.census;
  const auto terms = [](std::int64_t count) { return std::vector<Term>(count); };
  std::vector<std::int32_t> targets(itinerary.arrivals() * shape.top_k);
  auto replies = terms(census.replies_out * shape.reply_width());
  auto relays = terms(census.relays * shape.top_k);
  auto totals = terms(itinerary.tokens * shape.top_k);
  std::vector<float> weights(census.rows);
  std::vector<std::int32_t> batch_slots(census.rows);
  const bool summed = itinerary.relayed && !shape.invariant;
  const ResolveArgs args{.shape = shape,
                         .arrivals = itinerary.arrivals(),
                         .tokens = itinerary.tokens,
                         .tables = tables,
                         .legs = legs(itinerary.relayed),
                         .neighbours = hosts_.neighbours(shape.rank),
                         .leg_rows = summed ? errand.leg_rows.data() : nullptr,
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
  list_itinerary({hosts_, notes, args, errand.by_legs, mover_.piece_terms}, itinerary);

  if (errand.account) record_slots(itinerary, notes, options_.num_experts, *errand.account);
  const std::scoped_lock lock(mutex_);
  add_slots(itinerary, notes, counts_);
}

std::shared_ptr<const Seating> Router::seat(
    const std::vector<std::vector<std::int64_t>>& placement) const {
  return std::make_shared<Seating>(placement, shape_, *backend_, *kernels_, options_.timeout);
}

int Router::parts(std::int64_t tokens) const {
  return PartRule{options_.hidden * options_.dtype.bytes(), mover_.kind() != "cpu",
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
