#include "ep/fixed_carrier.hpp"

#include <algorithm>
#include <utility>

#include "ep/arguments.hpp"

namespace tokenferry::ep {
namespace {

int way(const Operation& operation) { return operation.outward() ? 0 : 1; }

std::uint32_t signature(const Operation& operation) {
  const std::uint64_t call = mix(operation.cargo.format, static_cast<int>(operation.call));
  return static_cast<std::uint32_t>(mix(call, operation.weighted ? 1 : 0));
}

/// The most replies from one rank to another.
std::int64_t leg_replies(const Context& context) {
  return context.options.max_tokens * (context.shape.invariant ? context.shape.top_k : 1);
}

std::int64_t widest_row(const ExpertGroupOptions& options) {
  Cargo backward;  // Rows, and a gradient for each slot's weight.
  backward.add(options.dtype, options.hidden);
  backward.add(kFloat32, options.top_k);
  return std::max(backward.stride, Cargo::fp8(options.hidden).stride);
}

}  // namespace

Census FixedCarrier::census(const Context& context) {
  const ExpertGroupOptions& options = context.options;
  const Shape& shape = context.shape;
  const std::int64_t expert_rows = context.tuning.expert_rows;
  Census census;
  census.rows = expert_rows > 0 ? expert_rows * shape.local() : fixed_rows(options, shape.ranks());
  census.padded = expert_rows == 0 && options.expert_alignment > 1;
  census.group_tokens = -1;
  census.most_tokens = options.max_tokens;
  census.replies_out = (shape.ranks() - 1) * leg_replies(context);
  return census;
}

FixedCarrier::FixedCarrier(const Context& context)
    : context_(context),
      stride_(widest_row(context.options)),
      slots_at_(round_up(std::int64_t{context.shape.bins()} * 4, 256)),
      rows_at_(slots_at_ + round_up(context.options.max_tokens * context.shape.top_k *
                                        std::int64_t{sizeof(Slot)},
                                    256)),
      faults_(context.backend().allocate_pinned(sizeof(Faults))) {
  const Shape& shape = context.shape;
  const std::int64_t tokens = context.options.max_tokens;
  fabric::Fabric& fabric = context.fabric;
  faults() = {};
  if (shape.ranks() > 1) {
    fabric.light_beacons("ExpertGroup");
    windows_[0] = fabric.share("ExpertGroup", fabric.kind(), rows_at_ + (tokens * stride_));
    windows_[1] = fabric.share("ExpertGroup", fabric.kind(), census(context).replies_out * stride_);
    bytes_ = windows_[0][shape.rank]->bytes() + windows_[1][shape.rank]->bytes();
  }
  const Work::Sizes sizes{shape.bins(), tokens * shape.top_k,
                          context.kernels.route_scratch(shape, tokens),
                          tokens * Cargo::fp8(context.options.hidden).stride};
  work_memory_ = context.backend().allocate(Work::in(nullptr, sizes).bytes);
  work_ = Work::in(work_memory_.get(), sizes);
  state_memory_ = context.backend().allocate(state_in(nullptr).bytes);
  state_ = state_in(state_memory_.get());
  bytes_ += work_.bytes + state_.bytes;
  write_state();
}

FixedCarrier::State FixedCarrier::state_in(std::byte* block) const {
  const int ranks = context_.shape.ranks();
  Carver carver(block);
  return {{carver.take<Peer>(ranks), carver.take<Peer>(ranks)},
          carver.take<fabric::FlagPage*>(ranks),
          carver.take<std::uint32_t>(2),
          carver.take<std::int32_t>(ranks),
          carver.take<std::int32_t>(context_.shape.placement.experts),
          carver.take<std::int32_t>(1),
          carver.bytes()};
}

void FixedCarrier::write_state() {
  const int self = context_.shape.rank;
  const plan::Hosts& hosts = context_.hosts();
  std::vector<std::byte> block(state_.bytes);
  const State state = state_in(block.data());
  state.peers[0][self] = {nullptr, work_.slots, 0, 0, -1, 0};
  for (int rank = 0; rank < hosts.ranks() && hosts.ranks() > 1; ++rank) {
    state.pages[rank] = context_.fabric.beacons()->on_device(rank);
    if (rank == self) continue;
    const std::byte* window = windows_[0][rank]->data();
    const auto first_reply = static_cast<int>(hosts.turn(self, rank) * leg_replies(context_));
    state.peers[0][rank] = {window + rows_at_,
                            reinterpret_cast<const Slot*>(window + slots_at_),
                            0,
                            first_reply,
                            -1,
                            0};
    state.peers[1][rank].rows =
        windows_[1][rank]->data() + (hosts.turn(rank, self) * leg_replies(context_) * stride_);
  }
  const auto stream = context_.backend().make_stream();
  context_.kernels.upload({state_memory_.get(), block.data(), state_.bytes}, {stream.get()});
  context_.backend().finish(Stream{stream.get()}, context_.fabric.device_timeout());
}

void FixedCarrier::await(const Operation& operation, int flags, Stream stream) {
  const Shape& shape = context_.shape;
  if (shape.ranks() == 1) return;
  const int flag = flags + way(operation);
  const std::uint32_t* epoch = state_.epochs + way(operation);
  if (!context_.backend().queues()) {
    try {
      context_.fabric.beacons()->await_all(flag, *epoch);
    } catch (...) {
      context_.fabric.end_on_failure(operation.name);
      throw;
    }
    context_.fabric.check(operation.name);
  }
  context_.kernels.run(
      Await{state_.pages, shape.ranks(), shape.rank, flag, epoch, signature(operation),
            flags == fabric::kReady ? state_.present : nullptr, state_.broken, &faults()},
      stream);
}

void FixedCarrier::raise(const Operation& operation, int flags, Stream stream) {
  if (context_.shape.ranks() == 1) return;
  fabric::FlagPage* page = context_.fabric.beacons()->on_device(context_.shape.rank);
  context_.kernels.run(Raise{&page->flags[flags + way(operation)], state_.epochs + way(operation),
                             flags == fabric::kReady ? 1U : 0U, signature(operation)},
                       stream);
}

Outbox FixedCarrier::open(Operation& operation, Stream stream) {
  if (operation.cargo.stride > stride_) {
    refuse(operation.name, "a static group sends rows of at most ", stride_, " bytes, got ",
           operation.cargo.stride);
  }
  if (!operation.outward()) operation.cargo.stride = stride_;
  if (operation.making) operation.making->census = census(context_);
  operation.work = work_;
  operation.broken = state_.broken;
  Outbox outbox{.first_bad = &faults().bad};
  if (context_.shape.ranks() == 1) return outbox;

  await(operation, fabric::kDone, stream);
  std::byte* window = windows_[way(operation)][context_.shape.rank]->data();
  if (operation.outward()) {
    outbox.counts = reinterpret_cast<std::int32_t*>(window);
    outbox.slots = reinterpret_cast<Slot*>(window + slots_at_);
    outbox.rows = window + rows_at_;
  } else {
    outbox.rows = window;
    outbox.live = operation.routing->tables().replies;
    outbox.run = static_cast<std::int32_t>(leg_replies(context_));
  }
  return outbox;
}

void FixedCarrier::depart(Operation& operation, Stream stream) {
  raise(operation, fabric::kReady, stream);
}

void FixedCarrier::arrive(Operation& operation, Stream stream) {
  await(operation, fabric::kReady, stream);
}

const Peer* FixedCarrier::steer(Operation& operation, Stream stream) {
  if (operation.making) {
    const Routing& routing = *operation.routing;
    context_.kernels.run(
        Tally{context_.shape, static_cast<int>(context_.options.expert_alignment),
              static_cast<int>(routing.census.rows), static_cast<int>(context_.tuning.expert_rows),
              state_.peers[0], slots_at_, state_.present, state_.totals, routing.tables(),
              routing.parts().replies, &faults()},
        stream);
  }
  return state_.peers[way(operation)];
}

void FixedCarrier::release(Operation& operation, Stream stream) {
  raise(operation, fabric::kDone, stream);
}

void FixedCarrier::check() {
  context_.backend().finish_all();
  context_.fabric.check("check");
  const Faults seen = std::exchange(faults(), {});
  if (seen.bad.position >= 0) refuse_id(context_.options, seen.bad);
  if (seen.differing >= 0) {
    refuse("check", "ranks must make the same calls in the same order, with the same wire_dtype,",
           " but rank ", seen.differing, " made another than this rank");
  }
  if (seen.crowded < 0) return;
  const std::int64_t expert_rows = context_.tuning.expert_rows;
  refuse("dispatch", expert_rows > 0 ? "an expert can take " : "a rank can take max_rows = ",
         expert_rows > 0 ? expert_rows : census(context_).rows, " rows, but rank ", seen.crowded,
         " would have got ", seen.rows);
}

std::vector<std::int64_t> FixedCarrier::expert_counts(bool /*reset*/) {
  refuse("expert_counts", "a static group collects none; add up batch.counts in its place");
}

}  // namespace tokenferry::ep
