#include "ep/network_stage.hpp"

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

}  // namespace

NetworkStage::NetworkStage(const Context& context, const Launches& launches,
                           fabric::LocalExchange& local, std::unique_ptr<fabric::Network> network)
    : context_(context),
      launches_(launches),
      local_(local),
      network_(std::move(network)),
      peers_(context.backend().allocate(context.shape.ranks() * std::int64_t{sizeof(Peer)})) {}

void NetworkStage::send_to_experts(const Operation& operation, CallBuffers& buffers,
                                   Headers headers) {
  const Routing& routing = *operation.routing;
  const DispatchRuns& out = routing.layout.dispatch;
  const std::int64_t slots = slots_bytes(operation);
  const std::int64_t stride = operation.payload.stride;
  const DType dtype = operation.payload.planes[0].dtype;
  const fabric::Space receive_buffer =
      local_.receive_space(*buffers.buffer, out.received_rows * slots, out.received_rows * stride);
  std::vector<fabric::PeerRows> sends;
  std::vector<fabric::PeerRows> receives;
  add(sends, out.sends, buffers.outbox.metadata, slots, kInt32);
  add(sends, out.sends, buffers.outbox.rows, stride, dtype);
  add(receives, out.receives, receive_buffer.metadata, slots, kInt32);
  add(receives, out.receives, receive_buffer.rows, stride, dtype);
  const Stream stream = local_.inbound(*buffers.buffer);
  network_->all_to_all(operation.name, sends, receives, routing.layout.packs, stream);
  if (operation.new_routing) validate_received(routing, headers, receive_buffer.metadata, stream);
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
    validate_slots(shape, origin, *headers[origin],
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
                    std::as_writable_bytes(std::span(all)));
  for (const int rank : context_.hosts().around(context_.shape.rank)) {
    if (all[rank] != mine) {
      throw IntegrityError(concat(operation, ": rank ", rank, " got other counts than this rank"));
    }
  }
}

const std::byte* NetworkStage::send_back(const Operation& operation, CallBuffers& buffers) {
  const DispatchLayout& layout = operation.routing->layout;
  const CombineRuns& back = layout.combine;
  const std::int64_t stride = operation.payload.stride;
  const DType dtype = operation.payload.planes[0].dtype;
  const Stream stream = local_.inbound(*buffers.buffer);
  std::byte* receive_buffer = local_.reserve(
      buffers.receive_buffer, ((back.received_rows + layout.relays) * stride) + 1, stream);
  std::byte* sums = receive_buffer + (back.received_rows * stride);
  if (layout.relays > 0) {
    local_.await_neighbours(*buffers.buffer, stream);
    context_.kernels.upload({peers_.get(), buffers.tables.data(), std::ssize(buffers.tables)},
                            stream);
    launches_.add_relays(operation, reinterpret_cast<const Peer*>(peers_.get()), sums, stream);
    // Had the watchdog released that wait, another host would take rubbish for sums.
    context_.backend().finish(stream, context_.fabric.device_timeout());
    context_.fabric.check(operation.name);
  }
  std::vector<fabric::PeerRows> sends;
  std::vector<fabric::PeerRows> receives;
  add(sends, back.sends, buffers.outbox.rows, stride, dtype);
  add(sends, back.relay_sends, sums, stride, dtype);
  add(receives, back.receives, receive_buffer, stride, dtype);
  network_->all_to_all(operation.name, sends, receives, layout.packs, stream);
  return receive_buffer;
}

}  // namespace tokenferry::ep
