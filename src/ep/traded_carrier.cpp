#include "ep/traded_carrier.hpp"

#include <algorithm>
#include <utility>

#include "ep/arguments.hpp"
#include "ep/parts.hpp"
#include "observe/hooks.hpp"

namespace tokenferry::ep {
namespace {

using namespace std::chrono_literals;
using fabric::Hold;
using fabric::Range;
using fabric::Region;

}  // namespace

std::int64_t TradedCarrier::note_bytes(const Shape& shape) {
  const int experts = shape.placement.experts;
  return Note::bytes(shape.bins() - experts + Seating::most_entries(experts));
}

TradedCarrier::TradedCarrier(const Context& context, std::unique_ptr<Crossing> crossing)
    : context_(context),
      harbour_("ExpertGroup", context.fabric),
      crossing_(std::move(crossing)),
      peers_(context.backend().allocate(context.shape.ranks() * std::int64_t{sizeof(Peer)})),
      counts_(context.shape.placement.experts),
      notes_(context.shape.ranks()) {}

int TradedCarrier::parts(std::int64_t tokens) const {
  const PartRule rule{context_.options.hidden * context_.options.dtype.bytes(),
                      context_.backend().queues(), crossing_ != nullptr, harbour_.copy_bytes()};
  return rule.parts(context_.shape, tokens);
}

Outbox TradedCarrier::open(Operation& operation, Stream stream) {
  if (context_.backend().capture(stream) != 0) {
    refuse(operation.name, "only a group with static=True can be captured in a CUDA graph");
  }
  const Routing& routing = *operation.routing;
  const std::int64_t stride = operation.payload.stride;
  const std::int64_t rows =
      operation.outward() ? routing.tokens : routing.census.homeward.local_rows;
  bool by_copies = harbour_.prefers_copies(rows * stride, operation.deferred);
  if (operation.making) {
    operation.making->by_legs = by_copies || crossing_;
    const Choice choice = crossing_ ? context_.tuning.choice_for(routing.tokens) : Choice{};
    operation.making->relayed = choice.relay;
    operation.packs = choice.pack;
  }
  by_copies = by_copies && (routing.by_legs || !operation.outward());

  fabric::Berth& berth = harbour_.claim(by_copies);
  operation.place = berth.index;
  if (std::cmp_equal(berth.index, places_.size())) places_.emplace_back().berth = &berth;
  Place& place = places_[berth.index];
  if (!place.report) {
    place.routed = context_.backend().make_event();
    place.report = context_.backend().allocate_pinned(std::int64_t{sizeof(BadId)} +
                                                      note_bytes(context_.shape));
    std::fill_n(reinterpret_cast<std::byte*>(place.note()), note_bytes(context_.shape),
                std::byte{});
  }
  const std::int64_t room =
      operation.outward() ? routing.export_rows() : routing.census.replies_out;
  place.outbox = harbour_.load(berth, room * slots_bytes(operation), room * stride, stream);
  if (operation.making) {
    const Work::Sizes sizes{routing.shape.bins(), routing.tokens * routing.shape.top_k,
                            context_.kernels.route_scratch(routing.shape, routing.tokens),
                            operation.quantises ? routing.tokens * stride : 0};
    operation.work =
        Work::in(harbour_.reserve(place.work, Work::in(nullptr, sizes).bytes, stream), sizes);
  }
  return {place.outbox.rows, reinterpret_cast<Slot*>(place.outbox.header),
          reinterpret_cast<std::int32_t*>(place.note() + 1), place.first_bad(), &place.routed};
}

void TradedCarrier::check_ids(const Operation& operation, const Place& place) const {
  if (place.note()->counts()[operation.routing->shape.bad_bin()] > 0) {
    refuse_id(context_.options, *place.first_bad());
  }
}

void TradedCarrier::depart(Operation& operation, Stream stream) {
  Place& place = places_[operation.place];
  device::Backend& backend = context_.backend();
  if (operation.making && (!operation.deferred || !backend.queues())) {
    // The host must wait for the counts anyway, so a bad id can stop the call before it begins.
    backend.finish(place.routed, context_.fabric.device_timeout());
    try {
      check_ids(operation, place);
    } catch (const InvalidArgument&) {
      backend.finish(stream, context_.fabric.device_timeout());  // A kernel still reads the rows.
      throw;
    }
  }
  harbour_.depart(*place.berth, stream);
  copied_calls_ += place.berth->letter.by_copies ? 1 : 0;
  // A wait for the network cannot look for signals, so it is never the caller's.
  last_task_ = place.task = worker_.submit([this, &operation, &place] { run(operation, place); },
                                           !operation.deferred && !crossing_);
}

void TradedCarrier::run(Operation& operation, Place& place) {
  try {
    context_.fabric.check(operation.name);
    trade(operation, place);
  } catch (...) {
    operation.failure = std::current_exception();
    observe::post_refusal(operation.name);
    context_.fabric.end_on_failure(operation.name);
    if (crossing_) crossing_->close();
  }
}

void TradedCarrier::trade(Operation& operation, Place& place) {
  post(operation, place);
  try {
    read_notes(operation, place);
  } catch (const InvalidArgument&) {
    operation.failure = std::current_exception();  // On all ranks alike, so the group goes on.
  }
  if (crossing_) {
    if (!operation.failure && operation.outward())
      cross(operation, [&] { crossing_->go_out(operation, place, harbour_, notes_); });
    crossing_->meet(operation.name, place, harbour_, mail_);
  }
  if (!operation.failure) {
    operation.outward() ? find_sources(operation, place) : find_replies(operation, place);
    if (operation.account) account_for(operation, place);
  }
  harbour_.moor(*place.berth);
}

template <class Move>
void TradedCarrier::cross(const Operation& operation, const Move& move) {
  const std::int64_t sent = crossing_->sent_bytes();
  const auto begun = observe::Clock::now();
  move();
  if (!operation.account) return;
  operation.account->network = observe::Clock::now() - begun;
  operation.account->network_bytes = crossing_->sent_bytes() - sent;
}

void TradedCarrier::account_for(const Operation& operation, Place& place) {
  observe::Exchange& account = *operation.account;
  const Routing& routing = *operation.routing;
  const Census& census = routing.census;
  account.received.resize(notes_.size());
  const auto count = [&](const Run& run) {
    if (run.rank != routing.shape.rank)
      account.received[run.rank] += run.rows * operation.payload.stride;
  };
  if (operation.outward()) {
    // What has landed in this rank's own window is among the landings.
    for (std::size_t origin = 0; origin < notes_.size(); ++origin)
      count({census.outward.sources[origin].rank, 0, census.outward.needed[origin]});
    std::ranges::for_each(census.outward.landings, count);
  } else {
    std::ranges::for_each(census.homeward.fetches, count);
    std::ranges::for_each(census.homeward.landings, count);
  }
  for (const Note* note : notes_) {
    // Another host's note may hold any number.
    const auto waited = std::clamp<std::int64_t>(note->waited, 0, std::int64_t{1} << 50);
    account.earlier_waits.emplace_back(std::chrono::nanoseconds(waited));
  }
  if (operation.making) record_slots(routing, notes_, counts_.size(), account);
  account.traded = traded_;
  account.waited = waited_;
  account.arrived = {observe::Clock::now()};
  if (place.berth->inbound)
    account.arrived = observe::now(context_.backend(), harbour_.inbound(*place.berth));
}

/// Starts the outbox on its way, and trades notes with all ranks.
void TradedCarrier::post(const Operation& operation, Place& place) {
  const Routing& routing = *operation.routing;
  fabric::Berth& berth = *place.berth;
  if (operation.making) context_.backend().finish(place.routed, context_.fabric.device_timeout());
  Note& note = *place.note();
  note = {.batch = operation.making ? batches_ + 1 : routing.batch,
          .seating = routing.seating ? routing.seating->fingerprint() : 0,
          .format = operation.payload.format,
          .call = operation.call,
          .weighted = static_cast<std::uint8_t>(operation.weighted),
          .by_legs = static_cast<std::uint8_t>(routing.by_legs),
          .relayed = static_cast<std::uint8_t>(routing.relayed),
          .packs = static_cast<std::uint8_t>(operation.packs),
          .parts = static_cast<std::int16_t>(operation.parts),
          .waited = waited_.count()};
  const Census& census = routing.census;
  std::int64_t rows = operation.outward() ? census.outward.local_rows : census.homeward.local_rows;
  if (operation.making) {
    rows = leg_rows_before(routing.shape, note, context_.hosts().neighbours(routing.shape.rank));
  }
  harbour_.ship(berth, rows * operation.payload.stride);

  // A collective needs one size from all ranks, even from those that have made another call.
  const std::int64_t size = crossing_ ? note_bytes(context_.shape)
                                      : Note::bytes(operation.making ? routing.shape.bins() : 0);
  mail_.resize(size * notes_.size());
  for (std::size_t rank = 0; rank < notes_.size(); ++rank) {
    notes_[rank] = reinterpret_cast<const Note*>(&mail_[rank * size]);
  }
  const std::span mine(reinterpret_cast<const std::byte*>(&note), size);
  // Timed with or without an observer, since another rank may have one.
  const auto posted = observe::Clock::now();
  if (crossing_) {
    crossing_->gather(operation.name, mine, mail_);
  } else {
    harbour_.trade(operation.name, berth, mine, mail_);
  }
  traded_ = observe::Clock::now();
  waited_ = traded_ - posted;
}

void TradedCarrier::read_notes(Operation& operation, Place& place) {
  check_same_call(operation.name, notes_);
  if (!operation.making) {
    place.tables.assign(notes_.size() * sizeof(Peer), {});
    return;
  }
  Routing& routing = *operation.making;
  const Shape& shape = routing.shape;
  if (crossing_) crossing_->inspect(shape, notes_);
  check_ids(operation, place);
  const std::int64_t alignment = context_.options.expert_alignment;
  check_dispatch_notes(shape, alignment, notes_);
  routing.census = take_census(shape, context_.hosts(), alignment, notes_, place.tables);
  routing.batch = ++batches_;
  const std::scoped_lock lock(counts_mutex_);
  add_slots(routing, notes_, counts_);
}

void TradedCarrier::find_sources(const Operation& operation, Place& place) {
  const int self = context_.shape.rank;
  const int ranks = context_.shape.ranks();
  // In the order in which neighbours send to this rank, which starts with the one before it.
  const auto origin = [&](int step) { return (self + ranks - step) % ranks; };
  std::vector<Range> ranges;
  for (int step = 1; step < ranks; ++step) {
    const Run& run = operation.routing->census.outward.sources[origin(step)];
    const Hold hold = run.rank == origin(step) ? Hold::own : Hold::relayed;
    for (const auto& [region, bytes] : {std::pair(Region::header, slots_bytes(operation)),
                                        std::pair(Region::rows, operation.payload.stride)}) {
      ranges.push_back({run.rank, hold, region, run.first * bytes, run.rows * bytes});
    }
  }
  const auto found = harbour_.fetch(*place.berth, ranges);
  place.peers()[self].slots = operation.work.slots;
  for (int step = 1; step < ranks; ++step) {
    Peer& peer = place.peers()[origin(step)];
    peer.slots = reinterpret_cast<const Slot*>(found[(2 * step) - 2]);
    peer.rows = found[(2 * step) - 1];
  }
}

void TradedCarrier::find_replies(const Operation& operation, Place& place) {
  const Homeward& home = operation.routing->census.homeward;
  const plan::Hosts& hosts = context_.hosts();
  const int self = context_.shape.rank;
  const std::int64_t stride = operation.payload.stride;
  std::vector<Range> ranges;
  ranges.reserve(home.fetches.size());
  for (const Run& run : home.fetches) {
    ranges.push_back({run.rank, Hold::own, Region::rows, run.first * stride, run.rows * stride});
  }
  std::ranges::sort(ranges, {}, [&](const Range& range) { return hosts.turn(range.rank, self); });
  const auto found = harbour_.fetch(*place.berth, ranges);
  Peer* peers = place.peers();
  for (std::size_t i = 0; i < ranges.size(); ++i) peers[ranges[i].rank].rows = found[i];
  const std::byte* landed = nullptr;
  if (crossing_)
    cross(operation, [&] { landed = crossing_->come_back(operation, place, harbour_); });
  for (int rank = 0; rank < hosts.ranks(); ++rank) {
    const std::byte* rows = hosts.together(rank, self) ? peers[rank].rows : landed;
    if (rows != nullptr) peers[rank].rows = rows + (home.bases[rank] * stride);
  }
}

bool TradedCarrier::settled(const Operation& operation) {
  return worker_.done(places_[operation.place].task);
}

void TradedCarrier::arrive(Operation& operation, Stream stream) {
  const Place& place = places_[operation.place];
  try {
    while (!worker_.done(place.task, 20ms)) {
      if (context_.options.interrupt) context_.options.interrupt();
    }
  } catch (...) {
    context_.fabric.end_on_failure(operation.name);
    break_off();
    throw;
  }
  if (operation.failure && context_.fabric.ended()) std::rethrow_exception(operation.failure);
  context_.fabric.check(operation.name);
  harbour_.arrive(*place.berth, stream);
}

const Peer* TradedCarrier::steer(Operation& operation, Stream stream) {
  const Routing& routing = *operation.routing;
  if (!operation.outward()) {
    replies_sent_ += routing.census.replies_out + routing.census.relays;
    replies_received_ += routing.census.replies_in;
  }
  const auto& tables = places_[operation.place].tables;
  void* to = operation.making ? routing.lists.data : peers_.get();
  if (operation.making || routing.shape.ranks() > 1) {
    context_.kernels.upload({to, tables.data(), std::ssize(tables)}, stream);
  }
  return static_cast<const Peer*>(to);
}

void TradedCarrier::release(Operation& operation, Stream /*stream*/) {
  harbour_.release(*places_[operation.place].berth);
}

void TradedCarrier::add_stats(ExpertGroupStats& stats) {
  stats.buffer_bytes += harbour_.bytes();
  stats.replies_sent = replies_sent_;
  stats.replies_received = replies_received_;
  stats.copied_calls = copied_calls_;
  if (crossing_) stats.network_bytes = crossing_->sent_bytes();
}

std::vector<std::int64_t> TradedCarrier::expert_counts(bool reset) {
  const std::scoped_lock lock(counts_mutex_);
  return reset ? std::exchange(counts_, std::vector<std::int64_t>(counts_.size())) : counts_;
}

void TradedCarrier::break_off() {
  if (!crossing_) return;
  if (!worker_.done(last_task_)) crossing_->cancel();
  last_task_ = worker_.submit([this] { crossing_->close(); }, true);
}

void TradedCarrier::close() {
  // Ranks mostly close together, and a peer may still need this one's part of an open call.
  if (!worker_.done(last_task_, 500ms)) {
    context_.fabric.end({"close: this rank closed the group in mid-call", {context_.shape.rank}});
  }
  break_off();
  while (!worker_.done(last_task_, 1s)) {
  }
  harbour_.drain();
}

}  // namespace tokenferry::ep
