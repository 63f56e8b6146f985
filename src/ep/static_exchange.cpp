#include "ep/static_exchange.hpp"

#include <algorithm>
#include <utility>

#include "ep/arguments.hpp"

namespace tokenferry::ep {
namespace {

constexpr std::int64_t kAlignment = 256;
constexpr std::int64_t kMostTokensInOneLaunch = 256;

std::string describe(const CallHeader& header) {
  if (header.call == Call::dispatch) return "dispatch";
  return concat(header.call == Call::combine ? "combine" : "the backward pass of combine",
                " (of the batch from call ", header.dispatch,
                header.weighted ? ")" : ", weighted=False)");
}

[[noreturn]] void refuse_difference(int rank, const Faults& seen) {
  const bool known = seen.theirs.number == seen.mine.number;  // Or the peer has gone on.
  if (known && describe(seen.mine) == describe(seen.theirs)) {
    refuse("check", "ranks must send rows of the same types, with the same wire_dtype and the",
           " same inputs requiring gradients, but rank ", seen.differing, " differs from rank ",
           rank, " in call ", seen.mine.number);
  }
  refuse("check", "ranks must make the same calls in the same order, but in call ",
         seen.mine.number, " rank ", rank, " called ", describe(seen.mine), " and rank ",
         seen.differing, known ? " called " + describe(seen.theirs) : " did not");
}

/// For `LateWeights::out`.
std::int64_t weighted_bytes(const Context& context) {
  const std::int64_t slots = context.options.max_tokens * context.shape.top_k;
  return context.tuning.expert_rows > 0 ? slots * std::int64_t{sizeof(Term)} : 0;
}

/// The most replies from one rank to another.
std::int64_t most_replies(const Context& context) {
  return context.options.max_tokens * (context.shape.invariant ? context.shape.top_k : 1);
}

std::int64_t widest_row(const ExpertGroupOptions& options) {
  Payload backward;  // Rows, and a gradient for each slot's weight.
  backward.add(options.dtype, options.hidden);
  backward.add(kFloat32, options.top_k);
  return std::max(backward.stride, Payload::fp8(options.hidden).stride);
}

}  // namespace

DispatchLayout StaticExchange::layout(const Context& context) {
  const ExpertGroupOptions& options = context.options;
  const Shape& shape = context.shape;
  const std::int64_t expert_rows = context.tuning.expert_rows;
  DispatchLayout sizes;
  sizes.rows = expert_rows > 0 ? expert_rows * shape.local() : fixed_rows(options, shape.ranks());
  sizes.padded = expert_rows == 0 && options.expert_alignment > 1;
  sizes.group_tokens = -1;
  sizes.most_tokens = options.max_tokens;
  sizes.replies_out = (shape.ranks() - 1) * most_replies(context);
  return sizes;
}

StaticExchange::StaticExchange(const Context& context, std::unique_ptr<fabric::Network> network)
    : context_(context),
      one_copy_(context.fabric.kind() != fabric::Window::Kind::device),
      stride_(widest_row(context.options)),
      slots_at_(round_up(std::int64_t{context.shape.bins()} * 4, kAlignment)),
      rows_at_(slots_at_ + round_up(context.options.max_tokens * context.shape.top_k *
                                        std::int64_t{sizeof(Slot)},
                                    kAlignment)),
      section_bytes_(round_up(rows_at_ + (context.options.max_tokens * stride_), kAlignment)),
      sections_at_(round_up(context.shape.ranks() * std::int64_t{sizeof(PeerFlags)}, kAlignment)),
      replies_at_(sections_at_ + ((one_copy_ ? 1 : context.hosts().neighbours(context.shape.rank)) *
                                  section_bytes_)),
      faults_(context.backend().allocate_pinned(sizeof(Faults))) {
  const Shape& shape = context.shape;
  const std::int64_t tokens = context.options.max_tokens;
  fabric::Fabric& fabric = context.fabric;
  faults() = {};
  if (shape.ranks() > 1) share_windows();
  if (network) {
    const fabric::Window& own = *windows_[shape.rank];
    proxy_ = std::make_unique<StaticProxy>(
        context, std::move(network),
        StaticProxy::Buffers{
            .stride = stride_,
            .most_replies = most_replies(context),
            .slots_at = slots_at_,
            .rows_at = rows_at_,
            .section_bytes = section_bytes_,
            .flags = reinterpret_cast<PeerFlags*>(flag_windows_[shape.rank]->host_data()),
            .own_section = one_copy_ ? own.host_data() + sections_at_ : nullptr});
    bytes_ += proxy_->bytes();
  }
  const bool keeps_rows = context.tuning.expert_rows > 0;
  const Work::Sizes sizes{
      shape.bins(), tokens * shape.top_k, context.kernels.route_scratch(shape, tokens),
      tokens * (keeps_rows ? stride_ : Payload::fp8(context.options.hidden).stride)};
  work_memory_ = context.backend().allocate(Work::in(nullptr, sizes).bytes);
  work_ = Work::in(work_memory_.get(), sizes);
  state_memory_ = context.backend().allocate(state_in(nullptr).bytes + weighted_bytes(context));
  state_ = state_in(state_memory_.get());
  bytes_ += work_.bytes + state_.bytes + weighted_bytes(context);
  write_state();
  if (shape.ranks() > 1) fabric.gather("ExpertGroup", {}, {});  // Now all flags are zero.
}

void StaticExchange::share_windows() {
  using Kind = fabric::Window::Kind;
  fabric::Fabric& fabric = context_.fabric;
  const int self = context_.shape.rank;
  if (context_.kernels.waits_for_peers()) fabric.share_flags("ExpertGroup");
  const std::int64_t replies = context_.hosts().neighbours(self) * most_replies(context_);
  flag_windows_ = windows_ = fabric.share("ExpertGroup", one_copy_ ? Kind::host : Kind::device,
                                          replies_at_ + (replies * stride_));
  bytes_ = windows_[self]->bytes();
  if (one_copy_ || context_.hosts().count() == 1) return;
  flag_windows_ = fabric.share("ExpertGroup", Kind::host, sections_at_);
  bytes_ += flag_windows_[self]->bytes();
}

StaticExchange::State StaticExchange::state_in(std::byte* block) const {
  const int ranks = context_.shape.ranks();
  BumpAllocator block_parts(block);
  return {{block_parts.take<Peer>(ranks), block_parts.take<Peer>(ranks)},
          block_parts.take<Link>(ranks),
          block_parts.take<Progress>(1),
          block_parts.take<std::int32_t>(context_.shape.placement.experts),
          block_parts.take<Term>(0),
          block_parts.bytes()};
}

Link StaticExchange::link(int from, int to) const {
  if (!context_.hosts().together(from, to)) {
    if (to == context_.shape.rank) return proxy_->link_from(from);
    return proxy_->link_to(to, one_copy_ ? windows_[from]->data() + sections_at_ : nullptr);
  }
  const int send_order = context_.hosts().send_order(to, from);
  std::byte* window = windows_[to]->data();
  std::byte* section =
      sections_at_ + (one_copy_ ? windows_[from]->data() : window + (send_order * section_bytes_));
  return {reinterpret_cast<PeerFlags*>(flag_windows_[to]->data()) + from,
          reinterpret_cast<std::int32_t*>(section),
          reinterpret_cast<Slot*>(section + slots_at_),
          section + rows_at_,
          window + replies_at_ + (send_order * most_replies(context_) * stride_),
          {}};
}

void StaticExchange::write_state() {
  const int self = context_.shape.rank;
  const plan::Hosts& hosts = context_.hosts();
  std::vector<std::byte> block(state_.bytes);
  const State state = state_in(block.data());
  state.peers[0][self] = {nullptr, work_.slots, 0, 0, -1, 0};
  for (int rank = 0; rank < hosts.ranks(); ++rank) {
    if (rank == self) continue;
    state.links[rank] = link(self, rank);
    const Link inbound = link(rank, self);
    const int destination = ((rank - self + hosts.ranks()) % hosts.ranks()) - 1;
    const auto first_reply = static_cast<int>(destination * most_replies(context_));
    state.peers[0][rank] = {inbound.rows, inbound.slots, 0, first_reply, -1, 0};
    state.peers[1][rank].rows = inbound.replies;
  }
  const auto stream = context_.backend().make_stream();
  context_.kernels.upload({state_memory_.get(), block.data(), state_.bytes}, {stream.get()});
  if (hosts.ranks() > 1) {
    const std::vector<std::byte> zeros(sections_at_);
    context_.kernels.upload({flag_windows_[self]->data(), zeros.data(), sections_at_},
                            {stream.get()});
  }
  context_.backend().finish(Stream{stream.get()}, context_.fabric.device_timeout());
}

void StaticExchange::await(const Operation& operation, bool (Signals::*done)(int) const) {
  if (context_.kernels.waits_for_peers() || !operation.signals.on()) return;
  try {
    context_.fabric.await(operation.name,
                          [&](int peer) { return (operation.signals.*done)(peer); });
    if (proxy_ && done == &Signals::has_sent) proxy_->await(operation);
  } catch (...) {
    context_.fabric.end_on_failure(operation.name);
    abort();
    throw;
  }
}

Outbox StaticExchange::prepare(Operation& operation, Stream /*stream*/) {
  Payload& payload = operation.payload;
  if (payload.stride > stride_ || std::ssize(payload.planes) > Planes::kMost) {
    refuse(operation.name, "a static group sends rows of at most ", stride_, " bytes, from ",
           Planes::kMost, " tensors, got ", payload.stride, " from ", payload.planes.size());
  }
  if (!operation.to_experts()) payload.stride = stride_;
  if (operation.new_routing) operation.new_routing->layout = layout(context_);
  operation.work = work_;
  const Shape& shape = context_.shape;
  Outbox outbox{.first_bad = &faults().bad, .weighted_terms = state_.weighted_terms};
  operation.signals.faults = &faults();
  if (shape.ranks() == 1) return outbox;

  const auto* flags = context_.fabric.flags();
  // The proxy must give up first, since only it knows which rank of another host is silent.
  const Seconds timeout = context_.options.timeout + Seconds(proxy_ ? 0.5 : 0);
  if (proxy_ && operation.to_experts()) proxy_->announce(payload);
  operation.signals = {
      .links = state_.links,
      .flags = reinterpret_cast<const PeerFlags*>(flag_windows_[shape.rank]->data()),
      .progress = state_.progress,
      .origin = operation.new_routing ? nullptr : operation.routing->parts().origin,
      .faults = &faults(),
      .page = flags != nullptr ? flags->on_device(shape.rank) : nullptr,
      .timeout_ns = std::chrono::round<std::chrono::nanoseconds>(timeout).count(),
      .format = payload.format,
      .rank = shape.rank,
      .ranks = shape.ranks(),
      .call = operation.call,
      .weighted = operation.weighted,
      .one_copy = one_copy_};
  await(operation, &Signals::has_read);
  if (operation.to_experts()) {
    outbox.rows = link(shape.rank, operation.signals.peer(0)).rows;
  } else {
    outbox.live = operation.routing->tables().replies;
    outbox.run = static_cast<std::int32_t>(most_replies(context_));
  }
  return outbox;
}

void StaticExchange::post(Operation& operation, Stream /*stream*/) {
  if (proxy_) proxy_->post(operation);
}

void StaticExchange::wait(Operation& operation, Stream /*stream*/) {
  await(operation, &Signals::has_sent);
}

const Peer* StaticExchange::locate_rows(Operation& operation, Stream stream) {
  const Routing& routing = *operation.routing;
  if (operation.new_routing) operation.signals.origin = routing.parts().origin;
  // The last kernel of a small combine waits by itself. In a large one, a launch more costs
  // nothing.
  const bool waits_apart = operation.to_experts() || routing.tokens > kMostTokensInOneLaunch;
  if (operation.new_routing || (waits_apart && operation.signals.on())) {
    context_.kernels.lay_out(
        {operation.signals, false, operation.new_routing != nullptr, context_.shape,
         static_cast<int>(routing.tokens), static_cast<int>(context_.options.expert_alignment),
         static_cast<int>(routing.layout.rows), static_cast<int>(context_.tuning.expert_rows),
         state_.peers[0], slots_at_, state_.totals, routing.tables()},
        stream);
  }
  return state_.peers[operation.to_experts() ? 0 : 1];
}

void StaticExchange::release(Operation& operation, Stream stream) {
  if (operation.received || !operation.signals.on()) return;
  LayoutArgs args{};
  args.signals = operation.signals;
  args.releases = true;
  context_.kernels.lay_out(args, stream);
}

void StaticExchange::check() {
  context_.backend().finish_all();
  context_.fabric.check("check");
  const Faults seen = std::exchange(faults(), {});
  if (seen.bad.position >= 0) refuse_id(context_.options, seen.bad);
  if (seen.differing >= 0) refuse_difference(context_.shape.rank, seen);
  if (seen.overflow.rank < 0) return;
  const std::int64_t expert_rows = context_.tuning.expert_rows;
  refuse("dispatch", expert_rows > 0 ? "an expert can take " : "a rank can take max_rows = ",
         expert_rows > 0 ? expert_rows : layout(context_).rows, " rows, but rank ",
         seen.overflow.rank, " would have got ", seen.overflow.rows);
}

void StaticExchange::add_stats(ExpertGroupStats& stats) {
  stats.buffer_bytes += bytes_;
  if (proxy_) stats.network_bytes = proxy_->sent_bytes();
}

void StaticExchange::abort() {
  if (proxy_) proxy_->abort();
}

void StaticExchange::close() {
  context_.backend().finish_all();
  if (proxy_) proxy_->close();
}

std::vector<std::int64_t> StaticExchange::expert_counts(bool /*reset*/) {
  refuse("expert_counts", "a static group collects none; add up batch.counts in its place");
}

}  // namespace tokenferry::ep
