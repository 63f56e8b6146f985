#include "ep/network_stage.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "ep/validation.hpp"

namespace tokenferry::ep {
namespace {

/// Adds an extent for each run of a buffer whose rows have `bytes` each.
void add(std::vector<fabric::PeerRows>& extents, const std::vector<Run>& runs, std::byte* rows,
         std::int64_t bytes, DType dtype) {
  for (const Run& run : runs) {
    if (bytes > 0)
      extents.push_back({run.rank, rows + (run.first * bytes), run.rows * bytes, dtype});
  }
}

/// The slots and the rows of each run.
std::vector<fabric::PeerRows> tokens_in(const Operation& operation, const std::vector<Run>& runs,
                                        fabric::Space space) {
  std::vector<fabric::PeerRows> extents;
  add(extents, runs, space.metadata, slots_bytes(operation), kInt32);
  add(extents, runs, space.rows, operation.payload.stride, operation.payload.planes[0].dtype);
  return extents;
}

constexpr std::size_t kFlightsKept = std::size_t{4} * kMostParts;

void trace_network(const Operation& operation, observe::Time begun, std::int64_t bytes) {
  if (!operation.trace) return;
  operation.trace->network += observe::Clock::now() - begun;
  operation.trace->network_bytes += bytes;
}

}  // namespace

NetworkStage::NetworkStage(const Context& context, const Launches& launches,
                           fabric::LocalExchange& local, std::unique_ptr<fabric::Network> network)
    : context_(context),
      launches_(launches),
      local_(local),
      network_(std::move(network)),
      peers_(context.backend().allocate(context.shape.ranks() * std::int64_t{sizeof(Peer)})) {}

bool NetworkStage::sums_are_small(const Operation& operation) const {
  return std::ranges::any_of(operation.routing->layout.combine.relay_sends, [&](const Run& run) {
    return std::cmp_less_equal(run.rows * operation.payload.stride, network_->eager_bytes());
  });
}

void NetworkStage::gather_headers(const Operation& operation, CallBuffers& buffers,
                                  std::span<const std::byte> mine, std::span<std::byte> all,
                                  const std::function<void()>& find_neighbours) {
  const DispatchLayout& layout = operation.routing->layout;
  const auto& own = *reinterpret_cast<const Header*>(mine.data());
  buffers.summed = false;
  bool sent = false;
  const auto send = [&](const Extents& extents) {
    if (std::exchange(sent, true)) return;
    const bool pack = operation.new_routing ? operation.packs : layout.packs;
    const Stream stream = local_.inbound(*buffers.buffer);
    const auto begun = observe::Clock::now();
    const std::size_t bytes = network_->send_header(operation.name, mine, extents, pack, stream);
    rows_left_ = bytes > 0 ? std::optional(begun) : std::nullopt;
    trace_network(operation, begun, static_cast<std::int64_t>(bytes));
  };
  if (operation.new_routing) {
    const auto runs = sends_to_other_hosts(operation.routing->shape, context_.hosts(), own);
    send(tokens_in(operation, runs, buffers.outbox));
  } else if (operation.to_experts()) {
    send(tokens_in(operation, layout.dispatch.sends, buffers.outbox));
  } else if (!sums_are_small(operation)) {
    send(replies_out(operation, buffers));
  }
  // Sums need the neighbours' replies. If one is late the header goes ahead, and is kept moving,
  // or other hosts would take this rank for the late one.
  local_.all_gather(operation.name, *buffers.buffer, mine, all, [&] {
    send({});
    network_->progress();
  });
  const auto agrees = [&](int rank) {
    return same_call(own, *reinterpret_cast<const Header*>(&all[rank * mine.size()]));
  };
  if (!sent && std::ranges::all_of(context_.hosts().around(context_.shape.rank), agrees)) {
    find_neighbours();
    add_relays(operation, buffers);
    send(replies_out(operation, buffers));
  }
  send({});
  network_->receive_headers(operation.name, all);
}

void NetworkStage::all_to_all(const Operation& operation, CallBuffers& buffers,
                              const Extents& sends, const Extents& receives) {
  const auto begun = observe::Clock::now();
  const std::int64_t before = network_->sent_bytes();
  network_->all_to_all(operation.name, sends, receives, operation.routing->layout.packs,
                       local_.inbound(*buffers.buffer));
  trace_network(operation, begun, network_->sent_bytes() - before);
  const auto seconds = [](observe::Time time) { return Seconds(time.time_since_epoch()).count(); };
  const std::scoped_lock lock(flights_mutex_);
  flights_.emplace_back(seconds(rows_left_.value_or(begun)), seconds(observe::Clock::now()));
  if (flights_.size() > kFlightsKept) flights_.pop_front();
}

std::vector<Flight> NetworkStage::flights() {
  const std::scoped_lock lock(flights_mutex_);
  return {flights_.begin(), flights_.end()};
}

void NetworkStage::send_to_experts(const Operation& operation, CallBuffers& buffers,
                                   Headers headers) {
  const Routing& routing = *operation.routing;
  const DispatchRuns& out = routing.layout.dispatch;
  const fabric::Space space =
      local_.receive_space(*buffers.buffer, out.received_rows * slots_bytes(operation),
                           out.received_rows * operation.payload.stride);
  all_to_all(operation, buffers, tokens_in(operation, out.sends, buffers.outbox),
             tokens_in(operation, out.receives, space));
  if (operation.new_routing)
    validate_received(routing, headers, space.metadata, local_.inbound(*buffers.buffer));
}

void NetworkStage::validate_received(const Routing& routing, Headers headers,
                                     const std::byte* metadata, Stream stream) {
  const Shape& shape = routing.shape;
  const DispatchRuns& out = routing.layout.dispatch;
  device::Backend& backend = context_.backend();
  const std::int64_t bytes = out.received_rows * shape.top_k * std::int64_t{sizeof(Slot)};
  if (!backend.shares_host_memory() && bytes > 0) {
    std::byte* copy = slots_.reserve(bytes).data();
    backend.copy_one({copy, metadata, bytes}, stream);
    backend.finish(stream, context_.fabric.device_timeout());
    metadata = copy;
  }
  const std::span slots(reinterpret_cast<const Slot*>(metadata), out.received_rows * shape.top_k);
  for (int origin = 0; origin < shape.ranks(); ++origin) {
    const Run& run = out.sources[origin];
    if (origin == shape.rank || run.rank != shape.rank) continue;
    const std::span<const int> host = context_.hosts().around(shape.rank);
    validate_slots(shape, origin, headers[origin]->counts(),
                   slots.subspan(run.first * shape.top_k, run.rows * shape.top_k),
                   headers[origin]->relayed != 0 ? host : std::span(&shape.rank, 1));
  }
}

void NetworkStage::share_descriptors(const char* operation, CallBuffers& buffers,
                                     std::span<const std::byte> headers) {
  std::uint64_t mine = 0;
  for (std::size_t at = 0; at < headers.size(); at += sizeof mine) {
    std::int64_t word = 0;
    std::memcpy(&word, &headers[at], sizeof word);
    mine = mix(mine, word);
  }
  std::vector<std::uint64_t> all(context_.shape.ranks());
  local_.all_gather(operation, *buffers.buffer, std::as_bytes(std::span(&mine, 1)),
                    std::as_writable_bytes(std::span(all)), [&] { network_->progress(); });
  for (const int rank : context_.hosts().around(context_.shape.rank)) {
    if (all[rank] != mine) {
      throw IntegrityError(concat(operation, ": rank ", rank, " got other counts than this rank"));
    }
  }
}

std::byte* NetworkStage::reply_space(const Operation& operation, CallBuffers& buffers) {
  const DispatchLayout& layout = operation.routing->layout;
  const std::int64_t rows = layout.combine.received_rows + layout.relays;
  return local_.reserve(buffers.receive_buffer, (rows * operation.payload.stride) + 1,
                        local_.inbound(*buffers.buffer));
}

void NetworkStage::add_relays(const Operation& operation, CallBuffers& buffers) {
  const DispatchLayout& layout = operation.routing->layout;
  if (std::exchange(buffers.summed, true) || layout.relays == 0) return;
  const Stream stream = local_.inbound(*buffers.buffer);
  std::byte* sums =
      reply_space(operation, buffers) + (layout.combine.received_rows * operation.payload.stride);
  local_.await_neighbours(*buffers.buffer, stream);
  context_.kernels.upload({peers_.get(), buffers.tables.data(), std::ssize(buffers.tables)},
                          stream);
  launches_.add_relays(operation, reinterpret_cast<const Peer*>(peers_.get()), sums, stream);
  // Had the watchdog released that wait, another host would take rubbish for sums.
  context_.backend().finish(stream, context_.fabric.device_timeout());
  context_.fabric.check(operation.name);
}

NetworkStage::Extents NetworkStage::replies_out(const Operation& operation, CallBuffers& buffers) {
  const CombineRuns& back = operation.routing->layout.combine;
  const std::int64_t stride = operation.payload.stride;
  const DType dtype = operation.payload.planes[0].dtype;
  Extents extents;
  add(extents, back.sends, buffers.outbox.rows, stride, dtype);
  if (buffers.summed) {
    add(extents, back.relay_sends, reply_space(operation, buffers) + (back.received_rows * stride),
        stride, dtype);
  }
  return extents;
}

const std::byte* NetworkStage::send_back(const Operation& operation, CallBuffers& buffers) {
  add_relays(operation, buffers);
  std::byte* space = reply_space(operation, buffers);
  Extents receives;
  add(receives, operation.routing->layout.combine.receives, space, operation.payload.stride,
      operation.payload.planes[0].dtype);
  all_to_all(operation, buffers, replies_out(operation, buffers), receives);
  return space;
}

}  // namespace tokenferry::ep
