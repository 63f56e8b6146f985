#include "ep/dynamic_exchange.hpp"

#include <algorithm>
#include <utility>

#include "ep/arguments.hpp"
#include "ep/parts.hpp"
#include "observe/hooks.hpp"

namespace tokenferry::ep {
namespace {

using namespace std::chrono_literals;
using fabric::Range;
using fabric::Region;
using fabric::WindowRole;

}  // namespace

std::int64_t DynamicExchange::header_bytes(const Shape& shape) {
  const int experts = shape.placement.experts;
  return Header::bytes(shape.bins() - experts + PlacementMap::most_entries(experts));
}

DynamicExchange::DynamicExchange(const Context& context, std::unique_ptr<NetworkStage> network)
    : context_(context),
      local_("ExpertGroup", context.fabric),
      network_(std::move(network)),
      peers_(context.backend().allocate(context.shape.ranks() * std::int64_t{sizeof(Peer)})),
      counts_(context.shape.placement.experts),
      headers_(context.shape.ranks()) {}

int DynamicExchange::parts(std::int64_t tokens) const {
  const PartRule rule{context_.options.hidden * context_.options.dtype.bytes(),
                      context_.backend().queues(), network_ != nullptr, local_.copy_bytes()};
  return rule.parts(context_.shape, tokens);
}

Outbox DynamicExchange::prepare(Operation& operation, Stream stream) {
  if (context_.backend().capture(stream) != 0) {
    refuse(operation.name, "only a group with static=True can be captured in a CUDA graph");
  }
  const Routing& routing = *operation.routing;
  const std::int64_t stride = operation.payload.stride;
  const std::int64_t rows =
      operation.to_experts() ? routing.tokens : routing.layout.combine.local_rows;
  bool by_copies = local_.prefers_copies(rows * stride, operation.deferred);
  if (operation.new_routing) {
    operation.new_routing->by_destination = by_copies || network_;
    const Choice choice = network_ ? context_.tuning.choice_for(routing.tokens) : Choice{};
    operation.new_routing->relayed = choice.relay;
    operation.packs = choice.pack;
  }
  by_copies = by_copies && (routing.by_destination || !operation.to_experts());

  fabric::BufferSlot& buffer = local_.claim(by_copies);
  operation.buffer_index = buffer.index;
  if (std::cmp_equal(buffer.index, states_.size())) states_.emplace_back().buffer = &buffer;
  CallState& state = states_[buffer.index];
  if (!state.report) {
    state.routed = context_.backend().make_event();
    state.report = context_.backend().allocate_pinned(std::int64_t{sizeof(BadId)} +
                                                      header_bytes(context_.shape));
    std::fill_n(reinterpret_cast<std::byte*>(state.header()), header_bytes(context_.shape),
                std::byte{});
  }
  const std::int64_t room =
      operation.to_experts() ? routing.export_rows() : routing.layout.replies_out;
  state.outbox = local_.outbox(buffer, room * slots_bytes(operation), room * stride, stream);
  if (operation.new_routing) {
    const Work::Sizes sizes{routing.shape.bins(), routing.tokens * routing.shape.top_k,
                            context_.kernels.route_scratch(routing.shape, routing.tokens),
                            operation.quantises ? routing.tokens * stride : 0};
    operation.work =
        Work::in(local_.reserve(state.work, Work::in(nullptr, sizes).bytes, stream), sizes);
  }
  return {state.outbox.rows, reinterpret_cast<Slot*>(state.outbox.metadata),
          reinterpret_cast<std::int32_t*>(state.header() + 1), state.first_bad(), &state.routed};
}

void DynamicExchange::check_ids(const Operation& operation, const CallState& state) const {
  if (state.header()->counts()[operation.routing->shape.bad_bin()] > 0) {
    refuse_id(context_.options, *state.first_bad());
  }
}

void DynamicExchange::post(Operation& operation, Stream stream) {
  CallState& state = states_[operation.buffer_index];
  device::Backend& backend = context_.backend();
  if (operation.new_routing && (!operation.deferred || !backend.queues())) {
    // The host must wait for the counts anyway, so a bad id can stop the call before it begins.
    backend.finish(state.routed, context_.fabric.device_timeout());
    try {
      check_ids(operation, state);
    } catch (const InvalidArgument&) {
      backend.finish(stream, context_.fabric.device_timeout());  // A kernel still reads the rows.
      throw;
    }
  }
  local_.post(*state.buffer, stream);
  copied_calls_ += state.buffer->descriptor.by_copies ? 1 : 0;
  // A wait for the network cannot look for signals, so it is never the caller's.
  last_task_ = state.task = worker_.submit([this, &operation, &state] { run(operation, state); },
                                           !operation.deferred && !network_);
}

void DynamicExchange::run(Operation& operation, CallState& state) {
  try {
    context_.fabric.check(operation.name);
    negotiate(operation, state);
  } catch (...) {
    operation.failure = std::current_exception();
    observe::post_refusal(operation.name);
    context_.fabric.end_on_failure(operation.name);
    if (network_) network_->close();
  }
}

void DynamicExchange::negotiate(Operation& operation, CallState& state) {
  gather_headers(operation, state);
  try {
    read_headers(operation, state);
  } catch (const InvalidArgument&) {
    operation.failure = std::current_exception();  // On all ranks alike, so the group goes on.
  }
  if (network_) {
    if (!operation.failure && operation.to_experts())
      time_network(operation,
                   [&] { network_->send_to_experts(operation, state, local_, headers_); });
    network_->share_descriptors(operation.name, state, local_, gathered_);
  }
  if (!operation.failure) {
    operation.to_experts() ? find_sources(operation, state) : find_replies(operation, state);
    if (operation.trace) trace_arrival(operation, state);
  }
  local_.mark_ready(*state.buffer);
}

template <class Move>
void DynamicExchange::time_network(const Operation& operation, const Move& move) {
  const std::int64_t sent = network_->sent_bytes();
  const auto begun = observe::Clock::now();
  move();
  if (!operation.trace) return;
  operation.trace->network = observe::Clock::now() - begun;
  operation.trace->network_bytes = network_->sent_bytes() - sent;
}

void DynamicExchange::trace_arrival(const Operation& operation, CallState& state) {
  observe::ExpertCall& trace = *operation.trace;
  const Routing& routing = *operation.routing;
  const DispatchLayout& layout = routing.layout;
  trace.received.resize(headers_.size());
  const auto count = [&](const Run& run) {
    if (run.rank != routing.shape.rank)
      trace.received[run.rank] += run.rows * operation.payload.stride;
  };
  if (operation.to_experts()) {
    // What has arrived in this rank's own window is among the `receives`.
    for (std::size_t origin = 0; origin < headers_.size(); ++origin)
      count({layout.dispatch.sources[origin].rank, 0, layout.dispatch.needed[origin]});
    std::ranges::for_each(layout.dispatch.receives, count);
  } else {
    std::ranges::for_each(layout.combine.fetches, count);
    std::ranges::for_each(layout.combine.receives, count);
  }
  for (const Header* header : headers_) {
    // Another host's header may hold any number.
    const auto waited = std::clamp<std::int64_t>(header->waited, 0, std::int64_t{1} << 50);
    trace.earlier_waits.emplace_back(std::chrono::nanoseconds(waited));
  }
  if (operation.new_routing) record_slots(routing, headers_, counts_.size(), trace);
  trace.agreed = agreed_;
  trace.waited = waited_;
  trace.arrived = {observe::Clock::now()};
  if (state.buffer->inbound)
    trace.arrived = observe::now(context_.backend(), local_.inbound(*state.buffer));
}

/// Starts the outbox on its way, and exchanges headers with all ranks.
void DynamicExchange::gather_headers(const Operation& operation, CallState& state) {
  const Routing& routing = *operation.routing;
  fabric::BufferSlot& buffer = *state.buffer;
  if (operation.new_routing)
    context_.backend().finish(state.routed, context_.fabric.device_timeout());
  Header& header = *state.header();
  header = {.batch = operation.new_routing ? batches_ + 1 : routing.batch,
            .placement_map = routing.placement_map ? routing.placement_map->fingerprint() : 0,
            .format = operation.payload.format,
            .call = operation.call,
            .weighted = static_cast<std::uint8_t>(operation.weighted),
            .by_destination = static_cast<std::uint8_t>(routing.by_destination),
            .relayed = static_cast<std::uint8_t>(routing.relayed),
            .packs = static_cast<std::uint8_t>(operation.packs),
            .parts = static_cast<std::int16_t>(operation.parts),
            .waited = waited_.count()};
  const DispatchLayout& layout = routing.layout;
  std::int64_t rows =
      operation.to_experts() ? layout.dispatch.local_rows : layout.combine.local_rows;
  if (operation.new_routing) {
    rows = rows_before_destination(routing.shape, header,
                                   context_.hosts().neighbours(routing.shape.rank));
  }
  local_.copy_out(buffer, rows * operation.payload.stride);

  // A collective needs one size from all ranks, even from those that have made another call.
  const std::int64_t size = network_
                                ? header_bytes(context_.shape)
                                : Header::bytes(operation.new_routing ? routing.shape.bins() : 0);
  gathered_.resize(size * headers_.size());
  for (std::size_t rank = 0; rank < headers_.size(); ++rank) {
    headers_[rank] = reinterpret_cast<const Header*>(&gathered_[rank * size]);
  }
  const std::span mine(reinterpret_cast<const std::byte*>(&header), size);
  // Timed with or without an observer, since another rank may have one.
  const auto posted = observe::Clock::now();
  if (network_) {
    network_->all_gather(operation.name, mine, gathered_);
  } else {
    local_.all_gather(operation.name, buffer, mine, gathered_);
  }
  agreed_ = observe::Clock::now();
  waited_ = agreed_ - posted;
}

void DynamicExchange::read_headers(Operation& operation, CallState& state) {
  check_same_call(operation.name, headers_);
  if (!operation.new_routing) {
    state.tables.assign(headers_.size() * sizeof(Peer), {});
    return;
  }
  Routing& routing = *operation.new_routing;
  const Shape& shape = routing.shape;
  if (network_) network_->validate(shape, headers_);
  check_ids(operation, state);
  const std::int64_t alignment = context_.options.expert_alignment;
  check_dispatch_headers(shape, alignment, headers_);
  routing.layout = compute_layout(shape, context_.hosts(), alignment, headers_, state.tables);
  routing.batch = ++batches_;
  const std::scoped_lock lock(counts_mutex_);
  add_slots(routing, headers_, counts_);
}

void DynamicExchange::find_sources(const Operation& operation, CallState& state) {
  const int self = context_.shape.rank;
  const int ranks = context_.shape.ranks();
  // In the order in which neighbours send to this rank, which starts with the one before it.
  const auto origin = [&](int step) { return (self + ranks - step) % ranks; };
  std::vector<Range> ranges;
  for (int step = 1; step < ranks; ++step) {
    const Run& run = operation.routing->layout.dispatch.sources[origin(step)];
    const WindowRole role = run.rank == origin(step) ? WindowRole::own : WindowRole::relayed;
    for (const auto& [region, bytes] : {std::pair(Region::metadata, slots_bytes(operation)),
                                        std::pair(Region::rows, operation.payload.stride)}) {
      ranges.push_back({run.rank, role, region, run.first * bytes, run.rows * bytes});
    }
  }
  const auto found = local_.fetch(*state.buffer, ranges);
  state.peers()[self].slots = operation.work.slots;
  for (int step = 1; step < ranks; ++step) {
    Peer& peer = state.peers()[origin(step)];
    peer.slots = reinterpret_cast<const Slot*>(found[(2 * step) - 2]);
    peer.rows = found[(2 * step) - 1];
  }
}

void DynamicExchange::find_replies(const Operation& operation, CallState& state) {
  const CombineRuns& back = operation.routing->layout.combine;
  const plan::Hosts& hosts = context_.hosts();
  const int self = context_.shape.rank;
  const std::int64_t stride = operation.payload.stride;
  std::vector<Range> ranges;
  ranges.reserve(back.fetches.size());
  for (const Run& run : back.fetches) {
    ranges.push_back(
        {run.rank, WindowRole::own, Region::rows, run.first * stride, run.rows * stride});
  }
  std::ranges::sort(ranges, {},
                    [&](const Range& range) { return hosts.send_order(range.rank, self); });
  const auto found = local_.fetch(*state.buffer, ranges);
  Peer* peers = state.peers();
  for (std::size_t i = 0; i < ranges.size(); ++i) peers[ranges[i].rank].rows = found[i];
  const std::byte* received = nullptr;
  if (network_)
    time_network(operation, [&] { received = network_->send_back(operation, state, local_); });
  for (int rank = 0; rank < hosts.ranks(); ++rank) {
    const std::byte* rows = hosts.together(rank, self) ? peers[rank].rows : received;
    if (rows != nullptr) peers[rank].rows = rows + (back.bases[rank] * stride);
  }
}

bool DynamicExchange::ready(const Operation& operation) {
  return worker_.done(states_[operation.buffer_index].task);
}

void DynamicExchange::wait(Operation& operation, Stream stream) {
  const CallState& state = states_[operation.buffer_index];
  try {
    while (!worker_.done(state.task, 20ms)) {
      if (context_.options.interrupt) context_.options.interrupt();
    }
  } catch (...) {
    context_.fabric.end_on_failure(operation.name);
    abort();
    throw;
  }
  if (operation.failure && context_.fabric.ended()) std::rethrow_exception(operation.failure);
  context_.fabric.check(operation.name);
  local_.wait(*state.buffer, stream);
}

const Peer* DynamicExchange::locate_rows(Operation& operation, Stream stream) {
  const Routing& routing = *operation.routing;
  if (!operation.to_experts()) {
    replies_sent_ += routing.layout.replies_out + routing.layout.relays;
    replies_received_ += routing.layout.replies_in;
  }
  const auto& tables = states_[operation.buffer_index].tables;
  void* to = operation.new_routing ? routing.lists.data : peers_.get();
  if (operation.new_routing || routing.shape.ranks() > 1) {
    context_.kernels.upload({to, tables.data(), std::ssize(tables)}, stream);
  }
  return static_cast<const Peer*>(to);
}

void DynamicExchange::release(Operation& operation, Stream /*stream*/) {
  local_.release(*states_[operation.buffer_index].buffer);
}

void DynamicExchange::add_stats(ExpertGroupStats& stats) {
  stats.buffer_bytes += local_.bytes();
  stats.replies_sent = replies_sent_;
  stats.replies_received = replies_received_;
  stats.copied_calls = copied_calls_;
  if (network_) stats.network_bytes = network_->sent_bytes();
}

std::vector<std::int64_t> DynamicExchange::expert_counts(bool reset) {
  const std::scoped_lock lock(counts_mutex_);
  return reset ? std::exchange(counts_, std::vector<std::int64_t>(counts_.size())) : counts_;
}

void DynamicExchange::abort() {
  if (!network_) return;
  if (!worker_.done(last_task_)) network_->cancel();
  last_task_ = worker_.submit([this] { network_->close(); }, true);
}

void DynamicExchange::close() {
  // Ranks mostly close together, and a peer may still need this one's part of an open call.
  if (!worker_.done(last_task_, 500ms)) {
    context_.fabric.end({"close: this rank closed the group in mid-call", {context_.shape.rank}});
  }
  abort();
  while (!worker_.done(last_task_, 1s)) {
  }
  local_.drain();
}

}  // namespace tokenferry::ep
