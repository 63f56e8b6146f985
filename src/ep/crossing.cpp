#include "ep/crossing.hpp"

#include <cstring>
#include <utility>

#include "ep/inspection.hpp"

namespace tokenferry::ep {
namespace {

/// Adds a piece for each run of a buffer whose rows have `bytes` each.
template <class Piece>
void add(std::vector<Piece>& pieces, const std::vector<Run>& runs, std::byte* rows,
         std::int64_t bytes, DType dtype) {
  for (const Run& run : runs) {
    if (bytes > 0)
      pieces.push_back({run.rank, rows + (run.first * bytes), run.rows * bytes, dtype});
  }
}

}  // namespace

Crossing::Crossing(const Context& context, const Steps& steps,
                   std::unique_ptr<fabric::Network> network)
    : context_(context),
      steps_(steps),
      network_(std::move(network)),
      peers_(context.backend().allocate(context.shape.ranks() * std::int64_t{sizeof(Peer)})) {}

void Crossing::gather(const char* operation, std::span<const std::byte> mine,
                      std::span<std::byte> all) {
  network_->all_gather(operation, mine, all);
}

void Crossing::inspect(const Shape& shape, Notes notes) const {
  for (int rank = 0; rank < shape.ranks(); ++rank) {
    inspect_note(shape, context_.options.max_tokens, rank, *notes[rank]);
  }
}

void Crossing::go_out(const Operation& operation, Passage& passage, fabric::Harbour& harbour,
                      Notes notes) {
  const Routing& routing = *operation.routing;
  const Outward& out = routing.census.outward;
  const std::int64_t slots = slots_bytes(operation);
  const std::int64_t stride = operation.payload.stride;
  const DType dtype = operation.payload.planes[0].dtype;
  const fabric::Space landing =
      harbour.relay(*passage.berth, out.landed_rows * slots, out.landed_rows * stride);
  std::vector<fabric::Outgoing> sends;
  std::vector<fabric::Incoming> landings;
  add(sends, out.sends, passage.outbox.header, slots, kInt32);
  add(sends, out.sends, passage.outbox.rows, stride, dtype);
  add(landings, out.landings, landing.header, slots, kInt32);
  add(landings, out.landings, landing.rows, stride, dtype);
  const Stream stream = harbour.inbound(*passage.berth);
  network_->trade(operation.name, sends, landings, routing.census.packs, stream);
  if (operation.making) inspect_landed(routing, notes, landing.header, stream);
}

void Crossing::inspect_landed(const Routing& routing, Notes notes, const std::byte* header,
                              Stream stream) {
  const Shape& shape = routing.shape;
  const Outward& out = routing.census.outward;
  device::Backend& backend = context_.backend();
  const std::int64_t bytes = out.landed_rows * shape.top_k * std::int64_t{sizeof(Slot)};
  if (backend.queues() && bytes > 0) {
    if (bytes > slots_room_) {
      slots_ = backend.allocate_pinned(device::with_headroom(bytes));
      slots_room_ = device::with_headroom(bytes);
    }
    backend.copy_one({slots_.get(), header, bytes}, stream);
    backend.finish(stream, context_.fabric.device_timeout());
    header = slots_.get();
  }
  const std::span slots(reinterpret_cast<const Slot*>(header), out.landed_rows * shape.top_k);
  for (int origin = 0; origin < shape.ranks(); ++origin) {
    const Run& run = out.sources[origin];
    if (origin == shape.rank || run.rank != shape.rank) continue;
    const std::span<const int> host = context_.hosts().around(shape.rank);
    inspect_slots(shape, origin, *notes[origin],
                  slots.subspan(run.first * shape.top_k, run.rows * shape.top_k),
                  notes[origin]->relayed != 0 ? host : std::span(&shape.rank, 1));
  }
}

void Crossing::meet(const char* operation, Passage& passage, fabric::Harbour& harbour,
                    std::span<const std::byte> notes) {
  std::uint64_t mine = 0;
  for (std::size_t at = 0; at < notes.size(); at += sizeof mine) {
    std::int64_t word = 0;
    std::memcpy(&word, &notes[at], sizeof word);
    mine = mix(mine, word);
  }
  std::vector<std::uint64_t> all(context_.shape.ranks());
  harbour.trade(operation, *passage.berth, std::as_bytes(std::span(&mine, 1)),
                std::as_writable_bytes(std::span(all)));
  for (const int rank : context_.hosts().around(context_.shape.rank)) {
    if (all[rank] != mine) {
      throw IntegrityError(concat(operation, ": rank ", rank, " got other counts than this rank"));
    }
  }
}

const std::byte* Crossing::come_back(const Operation& operation, Passage& passage,
                                     fabric::Harbour& harbour) {
  const Census& census = operation.routing->census;
  const Homeward& home = census.homeward;
  const std::int64_t stride = operation.payload.stride;
  const DType dtype = operation.payload.planes[0].dtype;
  const Stream stream = harbour.inbound(*passage.berth);
  std::byte* landing =
      harbour.reserve(passage.landing, ((home.landed_rows + census.relays) * stride) + 1, stream);
  std::byte* sums = landing + (home.landed_rows * stride);
  if (census.relays > 0) {
    harbour.await_neighbours(*passage.berth, stream);
    context_.kernels.upload({peers_.get(), passage.tables.data(), std::ssize(passage.tables)},
                            stream);
    steps_.add_relays(operation, reinterpret_cast<const Peer*>(peers_.get()), sums, stream);
    // Had the watchdog released that wait, another host would take rubbish for sums.
    context_.backend().finish(stream, context_.fabric.device_timeout());
    context_.fabric.check(operation.name);
  }
  std::vector<fabric::Outgoing> sends;
  std::vector<fabric::Incoming> landings;
  add(sends, home.sends, passage.outbox.rows, stride, dtype);
  add(sends, home.relay_sends, sums, stride, dtype);
  add(landings, home.landings, landing, stride, dtype);
  network_->trade(operation.name, sends, landings, census.packs, stream);
  return landing;
}

}  // namespace tokenferry::ep
