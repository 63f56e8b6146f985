#include "ep/dynamic_exchange.hpp"

#include <algorithm>
#include <utility>

#include "ep/parts.hpp"
#include "observe/hooks.hpp"

namespace tokenferry::ep {
namespace {

using namespace std::chrono_literals;
using fabric::Range;
using fabric::Region;
using fabric::WindowRole;

}  // namespace

DynamicExchange::DynamicExchange(const Context& context, const Launches& launches,
                                 std::unique_ptr<fabric::Network> network)
    : context_(context),
      local_("ExpertGroup", context.fabric),
      stage_(network ? std::make_unique<NetworkStage>(context, launches, local_, std::move(network))
                     : nullptr),
      peers_(context.backend().allocate(context.shape.ranks() * std::int64_t{sizeof(Peer)})),
      agreement_(context.options, context.shape, context.hosts(), stage_ != nullptr) {}

int DynamicExchange::parts(std::int64_t tokens) const {
  const PartRule rule{context_.options.hidden * context_.options.dtype.bytes(),
                      context_.backend().queues(), stage_ != nullptr, local_.copy_bytes()};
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
    operation.new_routing->by_destination = by_copies || stage_;
    const Choice choice = stage_ ? context_.tuning.choice_for(routing.tokens) : Choice{};
    operation.new_routing->relayed = choice.relay;
    operation.packs = choice.pack;
  }
  by_copies = by_copies && (routing.by_destination || !operation.to_experts());

  fabric::BufferSlot& buffer = local_.claim(by_copies);
  operation.buffer_index = buffer.index;
  if (std::cmp_equal(buffer.index, states_.size())) states_.emplace_back().buffer = &buffer;
  CallState& state = states_[buffer.index];
  if (!state.report) {
    const std::int64_t bytes = Agreement::header_bytes(context_.shape);
    state.routed = context_.backend().make_event();
    state.report = context_.backend().allocate_pinned(std::int64_t{sizeof(BadId)} + bytes);
    std::fill_n(reinterpret_cast<std::byte*>(state.header()), bytes, std::byte{});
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

void DynamicExchange::post(Operation& operation, Stream stream) {
  CallState& state = states_[operation.buffer_index];
  device::Backend& backend = context_.backend();
  if (operation.new_routing && (!operation.deferred || !backend.queues())) {
    // The host must wait for the counts anyway, so a bad id can stop the call before it begins.
    backend.finish(state.routed, context_.fabric.device_timeout());
    try {
      agreement_.check_ids(operation, *state.header(), *state.first_bad());
    } catch (const InvalidArgument&) {
      backend.finish(stream, context_.fabric.device_timeout());  // A kernel still reads the rows.
      throw;
    }
  }
  local_.post(*state.buffer, stream);
  copied_calls_ += state.buffer->descriptor.by_copies ? 1 : 0;
  // Ctrl-C cannot end a collective's wait, so such waits always run on the worker.
  const bool here = !operation.deferred && (!stage_ || stage_->network().interruptible());
  submitting_ = true;
  last_task_ = state.task =
      worker_.submit([this, &operation, &state] { run(operation, state); }, here);
  submitting_ = false;
}

void DynamicExchange::run(Operation& operation, CallState& state) {
  try {
    context_.fabric.check(operation.name);
    run_middle_stage(operation, state);
  } catch (...) {
    operation.failure = std::current_exception();
    observe::post_refusal(operation.name);
    context_.fabric.end_on_failure(operation.name);
    if (stage_) stage_->network().close();
  }
}

void DynamicExchange::run_middle_stage(Operation& operation, CallState& state) {
  gather_headers(operation, state);
  try {
    agreement_.check(operation, *state.first_bad(), state.tables);
  } catch (const InvalidArgument&) {
    operation.failure = std::current_exception();  // On all ranks alike, so the group goes on.
  }
  if (stage_) {
    if (!operation.failure && operation.to_experts())
      stage_->send_to_experts(operation, state, agreement_.headers());
    stage_->share_descriptors(operation.name, state, agreement_.bytes());
  }
  if (!operation.failure) {
    operation.to_experts() ? find_sources(operation, state) : find_replies(operation, state);
    if (operation.trace) trace_arrival(operation, state);
  }
  local_.mark_ready(*state.buffer);
}

void DynamicExchange::trace_arrival(const Operation& operation, CallState& state) {
  observe::ExpertCall& trace = *operation.trace;
  const Routing& routing = *operation.routing;
  const DispatchLayout& layout = routing.layout;
  trace.received.resize(routing.shape.ranks());
  const auto count = [&](const Run& run) {
    if (run.rank != routing.shape.rank)
      trace.received[run.rank] += run.rows * operation.payload.stride;
  };
  if (operation.to_experts()) {
    // What has arrived in this rank's own window is among the `receives`.
    for (int origin = 0; origin < routing.shape.ranks(); ++origin)
      count({layout.dispatch.sources[origin].rank, 0, layout.dispatch.needed[origin]});
    std::ranges::for_each(layout.dispatch.receives, count);
  } else {
    std::ranges::for_each(layout.combine.fetches, count);
    std::ranges::for_each(layout.combine.receives, count);
  }
  trace.arrived = {observe::Clock::now()};
  if (state.buffer->inbound)
    trace.arrived = observe::now(context_.backend(), local_.inbound(*state.buffer));
}

/// Starts the outbox on its way, and all-gathers the headers.
void DynamicExchange::gather_headers(const Operation& operation, CallState& state) {
  const Routing& routing = *operation.routing;
  const DispatchLayout& layout = routing.layout;
  auto rows = operation.to_experts() ? layout.dispatch.local_rows : layout.combine.local_rows;
  if (operation.new_routing) {
    context_.backend().finish(state.routed, context_.fabric.device_timeout());
    const int neighbours = context_.hosts().neighbours(routing.shape.rank);
    rows = rows_before_destination(routing.shape, *state.header(), neighbours);
  } else {
    state.tables.assign(routing.shape.ranks() * sizeof(Peer), {});
  }
  local_.copy_out(*state.buffer, rows * operation.payload.stride);
  state.found_neighbours = false;
  agreement_.gather(operation, *state.header(), [&](auto mine, auto all) {
    stage_ ? stage_->gather_headers(operation, state, mine, all,
                                    [&] { find_neighbours_replies(operation, state); })
           : local_.all_gather(operation.name, *state.buffer, mine, all);
  });
}

void DynamicExchange::find_sources(const Operation& operation, CallState& state) {
  const int self = context_.shape.rank;
  const int ranks = context_.shape.ranks();
  // In the order in which neighbours send to this rank, which starts with the one before it.
  const auto origin = [&](int step) { return (self + ranks - step) % ranks; };
  std::vector<Range> ranges;
  for (int step = 1; step < ranks; ++step) {
    const Run& run = operation.routing->layout.dispatch.sources[origin(step)];
    const WindowRole role = run.rank == origin(step) ? WindowRole::own : WindowRole::received;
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

void DynamicExchange::find_neighbours_replies(const Operation& operation, CallState& state) {
  if (std::exchange(state.found_neighbours, true)) return;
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
}

void DynamicExchange::find_replies(const Operation& operation, CallState& state) {
  find_neighbours_replies(operation, state);
  const std::byte* received = stage_ ? stage_->send_back(operation, state) : nullptr;
  const plan::Hosts& hosts = context_.hosts();
  const auto& bases = operation.routing->layout.combine.bases;
  Peer* peers = state.peers();
  for (int rank = 0; rank < hosts.ranks(); ++rank) {
    const std::byte* rows = hosts.together(rank, context_.shape.rank) ? peers[rank].rows : received;
    if (rows != nullptr) peers[rank].rows = rows + (bases[rank] * operation.payload.stride);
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
  if (!operation.to_experts()) agreement_.count_replies(routing.layout);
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
  agreement_.add_stats(stats);
  stats.copied_calls = copied_calls_;
  if (stage_) stats.network_bytes = stage_->network().sent_bytes();
}

std::vector<std::int64_t> DynamicExchange::expert_counts(bool reset) {
  return agreement_.expert_counts(reset);
}

void DynamicExchange::abort() {
  if (!stage_) return;
  if (submitting_) {  // A signal handler has interrupted the task, which closes the network itself.
    stage_->network().cancel();
    return;
  }
  if (!worker_.done(last_task_)) stage_->network().cancel();
  last_task_ = worker_.submit([this] { stage_->network().close(); }, true);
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
