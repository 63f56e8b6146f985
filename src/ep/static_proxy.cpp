#include "ep/static_proxy.hpp"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <thread>
#include <utility>

#include "ep/validation.hpp"

namespace tokenferry::ep {
namespace {

using namespace std::chrono_literals;

// A call that follows a dispatch from more calls ago than this moves the whole of its buffers.
constexpr std::int64_t kRememberedCalls = 1024;

/// A `CallHeader` as it travels: without padding, and valid with any bytes.
struct SentHeader {
  std::uint64_t fingerprint;
  std::int64_t number;
  std::int64_t dispatch;
  std::uint64_t format;
  std::uint32_t call;
  std::uint32_t weighted;

  bool operator==(const SentHeader&) const = default;

  static SentHeader of(const CallHeader& own) {
    return {own.fingerprint,
            own.number,
            own.dispatch,
            own.format,
            static_cast<std::uint32_t>(own.call),
            own.weighted ? 1U : 0U};
  }
  static SentHeader at(const std::byte* bytes) {
    SentHeader header{};
    std::memcpy(&header, bytes, sizeof header);
    return header;
  }
};

constexpr int way_of(const CallHeader& header) { return header.call == Call::combine ? 1 : 0; }

}  // namespace

StaticProxy::StaticProxy(const Context& context, std::unique_ptr<fabric::Network> network,
                         Buffers buffers)
    : context_(context),
      buffers_(buffers),
      peers_(context.hosts().remote(context.shape.rank)),
      header_bytes_(sizeof(SentHeader) + (context.shape.bins() * sizeof(std::int32_t))),
      headers_(header_bytes_ * context.shape.ranks()),
      dispatches_(kRememberedCalls),
      network_(std::move(network)),
      polls_(context.kernels.waits_for_peers()) {
  const auto lay_out = [&](std::byte* block) {
    BumpAllocator parts(block);
    std::byte* section = buffers.own_section != nullptr
                             ? buffers.own_section
                             : parts.take<std::byte>(buffers.section_bytes);
    const std::int64_t replies = buffers.most_replies * buffers.stride;
    for (const int rank : peers_) {
      auto* flags = parts.take<PeerFlags>(1);
      auto* replies_out = parts.take<std::byte>(replies);
      auto* arrivals = parts.take<std::byte>(buffers.section_bytes);
      auto* replies_in = parts.take<std::byte>(replies);
      if (block == nullptr) continue;
      outbound_.push_back(link_in(section, replies_out, flags));
      inbound_.push_back(link_in(arrivals, replies_in, buffers.flags + rank));
    }
    return parts.bytes();
  };
  bytes_ = lay_out(nullptr) + std::int64_t{alignof(PeerFlags)};
  memory_ = context.backend().allocate_pinned(bytes_);
  std::fill_n(memory_.get(), bytes_, std::byte{});
  const auto address = reinterpret_cast<std::intptr_t>(memory_.get());
  lay_out(memory_.get() + (round_up(address, std::int64_t{alignof(PeerFlags)}) - address));
  if (polls_) worker_.submit([this] { poll(); });
}

Link StaticProxy::link_in(std::byte* section, std::byte* replies, PeerFlags* flags) const {
  return {flags,
          reinterpret_cast<std::int32_t*>(section),
          reinterpret_cast<Slot*>(section + buffers_.slots_at),
          section + buffers_.rows_at,
          replies,
          {}};
}

Link StaticProxy::link_to(int rank, std::byte* own_section) const {
  const Link& link = outbound_[std::ranges::lower_bound(peers_, rank) - peers_.begin()];
  return own_section != nullptr ? link_in(own_section, link.replies, link.flags) : link;
}

Link StaticProxy::link_from(int rank) const {
  return inbound_[std::ranges::lower_bound(peers_, rank) - peers_.begin()];
}

void StaticProxy::announce(const Payload& payload) {
  const std::scoped_lock lock(mutex_);

  strides_[payload.format] = payload.stride;
}

void StaticProxy::post(const Operation& operation) {
  if (polls_) return;
  submitting_ = true;
  tasks_[operation.signals.way()] =
      worker_.submit([this] { serve(); }, !operation.deferred && network_->interruptible());
  submitting_ = false;
}

void StaticProxy::await(const Operation& operation) {
  while (!worker_.done(tasks_[operation.signals.way()], 20ms)) {
    if (context_.options.interrupt) context_.options.interrupt();
  }
  if (served_ >= operation.signals.number()) return;
  const std::scoped_lock lock(mutex_);
  std::rethrow_exception(failure_);
}

/// A kernel raises the flags only once all of its blocks have written, so any one of them will do.
bool StaticProxy::signalled() const { return fabric::observe(outbound_[0].flags->sent) > served_; }

void StaticProxy::poll() {
  // The calls of a step follow each other closely. Between steps, and in an idle group, it sleeps.
  for (Deadline idle(0s); !context_.fabric.ended();) {
    const bool stops = stopping_;
    if (signalled()) {
      serve();
      idle = Deadline(0s);
    } else if (stops) {
      break;
    } else if (const Seconds waited = idle.waited(); waited < 5ms) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(waited < 1s ? 20us : 1ms);
    }
  }
  network_->close();
}

void StaticProxy::serve() noexcept {
  try {
    context_.fabric.check("exchange");
    trade();
    return;
  } catch (const Error& error) {
    // A program that only replays graphs makes no call that could raise.
    if (polls_ && !context_.fabric.ended()) {
      std::fprintf(stderr, "tokenferry: rank %d: %s; results are NaN from now on\n",
                   context_.shape.rank, error.what());
    }
    const auto* lost = dynamic_cast<const PeerLost*>(&error);
    context_.fabric.end(lost != nullptr ? *lost : PeerLost(error.what(), {context_.shape.rank}));
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
  } catch (...) {
    context_.fabric.end_on_failure("exchange");
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
  }
  network_->close();
}

StaticProxy::Current StaticProxy::read_call() {
  // The next call may be out too, if it goes the other way.
  Current call{{}, buffers_.stride, nullptr};
  for (const CallHeader& header : outbound_[0].flags->headers) {
    if (Signals::relaxed(header.number) == served_ + 1) Signals::copy_header(call.header, header);
  }
  const CallHeader& own = call.header;
  if (own.number != served_ + 1) throw Error("exchange: the proxy has missed a call");
  if (way_of(own) == 0) {
    const std::scoped_lock lock(mutex_);
    call.stride = strides_.at(own.format);
  }
  // Ranks that agree on a call find the same here, or they would send other sizes than expected.
  Dispatch& kept = dispatches_[static_cast<std::uint64_t>(own.dispatch) % kRememberedCalls];
  if (call.dispatches()) {
    kept = {own.number, {}, std::vector<Traffic>(peers_.size())};
    for (const int rank : peers_) kept.out.push_back(traffic_of(outbound_[0], rank));
  }
  const bool recent = own.dispatch > 0 && own.number - own.dispatch < kRememberedCalls;
  if (recent && kept.number == own.dispatch) call.routing = &kept;
  return call;
}

StaticProxy::Traffic StaticProxy::traffic_of(const Link& link, int owner) const {
  const Shape& shape = context_.shape;
  const int first = shape.placement.first(owner);
  const int end = first + shape.placement.count(owner);
  Traffic traffic{std::vector<bool>(link.counts[shape.tokens_bin()]),
                  link.counts[shape.reply_bin(owner)]};
  for (std::size_t token = 0; token < traffic.tokens.size(); ++token) {
    traffic.tokens[token] = std::ranges::any_of(
        std::span(link.slots + (token * shape.top_k), shape.top_k),
        [&](const Slot& slot) { return slot.expert >= first && slot.expert < end; });
  }
  return traffic;
}

void StaticProxy::add_slots(Extents& extents, int rank, const Link& link) const {
  const std::int64_t tokens = link.counts[context_.shape.tokens_bin()];
  extents.push_back({rank, reinterpret_cast<std::byte*>(link.slots),
                     tokens * context_.shape.top_k * std::int64_t{sizeof(Slot)}, kInt32});
}

void StaticProxy::add_rows(Extents& extents, const Current& call, std::size_t peer,
                           bool outgoing) const {
  const Link& link = (outgoing ? outbound_ : inbound_)[peer];
  const auto add = [&](std::byte* rows, std::int64_t first, std::int64_t count) {
    extents.push_back({peers_[peer], rows + (first * call.stride), count * call.stride, kUInt8});
  };
  const bool back = way_of(call.header) == 1;
  if (call.routing == nullptr) {
    back ? add(link.replies, 0, buffers_.most_replies)
         : add(link.rows, 0, context_.options.max_tokens);
    return;
  }
  // Replies go against the tokens that they answer.
  const Traffic& traffic = (outgoing != back ? call.routing->out : call.routing->in)[peer];
  if (back) {
    add(link.replies, 0, traffic.replies);
    return;
  }
  const auto& tokens = traffic.tokens;
  for (auto run = tokens.begin(); (run = std::find(run, tokens.end(), true)) != tokens.end();) {
    const auto end = std::find(run, tokens.end(), false);
    add(link.rows, run - tokens.begin(), end - run);
    run = end;
  }
}

void StaticProxy::send_header(const Current& call) {
  const std::span header(header_of(context_.shape.rank), header_bytes_);
  const SentHeader own = SentHeader::of(call.header);
  std::memcpy(header.data(), &own, sizeof own);
  if (call.dispatches())
    std::memcpy(header.data() + sizeof own, outbound_[0].counts, header.size() - sizeof own);
  Extents extents;
  for (std::size_t peer = 0; peer < peers_.size(); ++peer) {
    const std::size_t first = extents.size();
    if (call.dispatches()) add_slots(extents, peers_[peer], outbound_[peer]);
    const std::size_t first_rows = extents.size();
    add_rows(extents, call, peer, true);
    std::size_t bytes = 0;
    for (const auto& extent : std::span(extents).subspan(first)) bytes += extent.bytes;
    // The slots then still go with the header, which saves the rows a round.
    if (bytes > network_->eager_bytes()) extents.resize(first_rows);
  }
  network_->send_header(name_of(call.header.call), header, extents, false, {});
}

void StaticProxy::receive_routing(const std::vector<std::size_t>& agreeing) {
  const Shape& shape = context_.shape;
  Extents sends;
  Extents receives;
  for (const std::size_t peer : agreeing) {
    const int rank = peers_[peer];
    const std::span counts(inbound_[peer].counts, shape.bins());
    std::memcpy(counts.data(), header_of(rank) + sizeof(SentHeader), counts.size_bytes());
    validate_counts(shape, context_.options.max_tokens, rank, counts);
    add_slots(sends, rank, outbound_[peer]);
    add_slots(receives, rank, inbound_[peer]);
  }
  network_->all_to_all("dispatch", sends, receives, false, {});
  for (const std::size_t peer : agreeing) {
    const Link& link = inbound_[peer];
    const auto slots = static_cast<std::size_t>(link.counts[shape.tokens_bin()]) * shape.top_k;
    validate_slots(shape, peers_[peer], link.counts, {link.slots, slots}, {&shape.rank, 1});
  }
}

void StaticProxy::trade() {
  const Current call = read_call();
  const char* operation = name_of(call.header.call);
  send_header(call);
  network_->receive_headers(operation, headers_);
  // Ranks that disagree leave each other's rows unread, as on one host.
  std::vector<std::size_t> agreeing;
  for (std::size_t peer = 0; peer < peers_.size(); ++peer) {
    if (SentHeader::at(header_of(peers_[peer])) == SentHeader::of(call.header))
      agreeing.push_back(peer);
  }
  if (call.dispatches()) {
    receive_routing(agreeing);
    Dispatch& kept = dispatches_[call.header.number % kRememberedCalls];
    std::vector<Traffic> sent(peers_.size());
    for (const std::size_t peer : agreeing) {
      sent[peer] = std::move(kept.out[peer]);
      kept.in[peer] = traffic_of(inbound_[peer], context_.shape.rank);
    }
    kept.out = std::move(sent);
  }
  Extents sends;
  Extents receives;
  for (const std::size_t peer : agreeing) {
    add_rows(sends, call, peer, true);
    add_rows(receives, call, peer, false);
  }
  network_->all_to_all(operation, sends, receives, false, {});
  raise_flags(call.header);
}

void StaticProxy::raise_flags(const CallHeader& own) {
  served_ = own.number;
  for (std::size_t peer = 0; peer < peers_.size(); ++peer) {
    const SentHeader theirs = SentHeader::at(header_of(peers_[peer]));
    // Kernels compare only the fingerprints, so these must differ if anything does.
    CallHeader header{};
    header.fingerprint = theirs == SentHeader::of(own) ? own.fingerprint : ~own.fingerprint;
    header.number = theirs.number;
    header.dispatch = theirs.dispatch;
    header.format = theirs.format;
    header.call =
        static_cast<Call>(std::min(theirs.call, static_cast<std::uint32_t>(Call::combine)));
    header.weighted = theirs.weighted != 0;
    PeerFlags& flags = *inbound_[peer].flags;
    Signals::copy_header(flags.headers[way_of(own)], header);
    fabric::publish(flags.read[way_of(own)], own.number);
    fabric::publish(flags.sent, own.number);
  }
}

void StaticProxy::abort() {
  // The group has ended, so whatever task is running or queued closes the network.
  network_->cancel();
  if (!polls_ && !submitting_) worker_.submit([this] { network_->close(); }, true);
}

void StaticProxy::close() {
  stopping_ = true;
  // Ranks mostly close together, and a peer may still need this one's part of an open call.
  if (!worker_.done(worker_.newest(), 500ms)) {
    context_.fabric.end({"close: this rank closed the group in mid-call", {context_.shape.rank}});
    network_->cancel();
  }
  while (!worker_.done(worker_.newest(), 1s)) {
  }
  network_->close();
}

}  // namespace tokenferry::ep
