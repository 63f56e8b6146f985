#include "fabric/network/ucx/link.hpp"

#include <poll.h>

#include <algorithm>
#include <set>
#include <thread>
#include <utility>

#include "core/interrupt.hpp"
#include "core/worker.hpp"
#include "fabric/network/wire.hpp"

namespace tokenferry::fabric::ucx {
namespace {

using namespace std::chrono_literals;

// A message's tag is its sender's rank, so those of one sender are matched in order.
constexpr Tag kGoodbyeTag = Tag{1} << 32U;
constexpr Tag kWholeTag = ~Tag{0};
constexpr RequestParams kPlain{};

// Waking a sleeper takes tens of microseconds. A worker's caller may want the core meanwhile.
constexpr Seconds kCallerYields = 2ms;
constexpr Seconds kWorkerYields = 200us;
constexpr int kSleepMilliseconds = 5;
constexpr int kTurnsWithoutWaiting = 64;
// A rank may send its last rows and go at once, and ranks that die together do so a moment apart.
constexpr Seconds kGrace = 20ms;
// For the peers to confirm a goodbye, which shows that they have all that went before it.
constexpr Seconds kLinger = 100ms;

}  // namespace

Link::Link(const Library& ucp, std::shared_ptr<Context> context, LinkOptions options)
    : ucp_(ucp), context_(std::move(context)), options_(std::move(options)), peers_(options_.size) {
  const WorkerParams params;
  ucp_.check(ucp_.worker_create(context_.get(), &params, &worker_), "ucp_worker_create");
  const Status status = ucp_.worker_get_efd(worker_, &events_);
  if (status != Status::ok) ucp_.worker_destroy(worker_);
  ucp_.check(status, "ucp_worker_get_efd");
}

std::vector<std::byte> Link::address() const {
  void* data = nullptr;
  std::size_t bytes = 0;
  ucp_.check(ucp_.worker_get_address(worker_, &data, &bytes), "ucp_worker_get_address");
  const auto* first = static_cast<const std::byte*>(data);
  std::vector<std::byte> copy(first, first + bytes);
  ucp_.worker_release_address(worker_, data);
  return copy;
}

void Link::reach(int rank, const std::byte* address) {
  Peer& peer = peers_[rank];
  const EndpointParams params{
      .address = address,
      .on_error = [](void* one, Endpoint*, Status) { static_cast<Peer*>(one)->broken = true; },
      .argument = &peer};
  Endpoint* endpoint = nullptr;
  ucp_.check(ucp_.ep_create(worker_, &params, &endpoint), concat("reaching rank ", rank).c_str());
  peer.endpoint = endpoint;
  void* result = ucp_.tag_recv_nbx(worker_, peer.goodbye.data(), sizeof peer.goodbye,
                                   kGoodbyeTag | static_cast<Tag>(rank), kWholeTag, &kPlain);
  if (status_of(result) == Status::in_progress) peer.goodbye_request = result;
}

void Link::greet(Seconds patience) {
  std::vector<std::byte> bytes(size());
  const auto [sends, receives] =
      all_gather_parts(rank(), std::span(bytes).subspan(rank(), 1), bytes);
  try {
    start(sends, receives, false);
    finish_within(patience);
  } catch (...) {
    disconnect();  // Before the bytes are freed.
    throw;
  }
}

void Link::all_gather(std::span<const std::byte> mine, std::span<std::byte> all) {
  const auto [sends, receives] = all_gather_parts(rank(), mine, all);
  start_all_to_all(sends, receives, {});
  finish_all_to_all();
}

void Link::add(Transfers& transfers, int rank, void* result,
               std::optional<std::size_t> least_bytes) {
  const Status status = status_of(result);
  if (status == Status::ok) return;
  transfers.push_back({rank, status == Status::in_progress ? result : nullptr, status,
                       least_bytes.has_value(), least_bytes.value_or(0)});
}

void Link::start_all_to_all(std::span<const Part> sends, std::span<const Part> receives,
                            Stream /*stream*/) {
  start(sends, receives, false);
}

void Link::start_any_size(std::span<const Part> sends, std::span<const Part> receives) {
  start(sends, receives, true);
}

void Link::start(std::span<const Part> sends, std::span<const Part> receives, bool any_size) {
  if (worker_ == nullptr) throw PeerLost("a rank closed the group", {});
  Transfers& transfers = started_.emplace_back();
  transfers.reserve(sends.size() + receives.size());
  for (const auto& [from, bytes] : receives) {
    add(transfers, from,
        ucp_.tag_recv_nbx(worker_, bytes.data(), bytes.size(), from, kWholeTag, &kAlwaysRequest),
        any_size ? 0 : bytes.size());
  }
  for (const auto& [to, bytes] : sends) {
    add(transfers, to,
        ucp_.tag_send_nbx(peers_[to].endpoint, bytes.data(), bytes.size(), rank(), &kPlain));
  }
  // Keeps the earlier ones moving while the caller packs and seals the next.
  if (started_.size() > 1) progress();
}

void Link::progress() {
  for (int turn = 0; worker_ != nullptr && turn < kTurnsWithoutWaiting; ++turn) {
    if (ucp_.worker_progress(worker_) == 0) break;
  }
}

Status Link::test(const Transfer& transfer) {
  if (!transfer.receives) return ucp_.request_check_status(transfer.request);
  MessageInfo info;
  const Status status = ucp_.tag_recv_request_test(transfer.request, &info);
  if (status != Status::ok) return status;
  peers_[transfer.rank].last_size = info.bytes;
  return info.bytes < transfer.least_bytes ? Status::truncated : Status::ok;
}

bool Link::reap(Transfers& transfers) {
  for (Transfer& transfer : transfers) {
    if (transfer.request == nullptr) continue;
    transfer.status = test(transfer);
    if (transfer.status != Status::in_progress)
      ucp_.request_free(std::exchange(transfer.request, nullptr));
  }
  std::erase_if(transfers, [](const Transfer& one) { return one.status == Status::ok; });
  return transfers.empty();
}

void Link::sleep() {
  if (ucp_.worker_arm(worker_) != Status::ok) {
    std::this_thread::yield();
    return;
  }
  pollfd events{events_, POLLIN, 0};
  poll(&events, 1, kSleepMilliseconds);
}

void Link::finish_within(Seconds timeout) {
  if (started_.empty()) throw PeerLost("a rank closed the group", {});
  Transfers& transfers = started_.front();
  const bool on_worker = tokenferry::Worker::inside();
  const Deadline deadline(timeout);
  const Deadline yields(on_worker ? kWorkerYields : kCallerYields);
  Deadline next_interrupt(kInterruptPeriod);
  std::optional<Deadline> grace;
  while (!reap(transfers)) {
    const bool moved = ucp_.worker_progress(worker_) != 0;
    if (!yields.passed()) {
      if (!moved) std::this_thread::yield();  // Not a bare spin: the peer may need this very core.
      continue;
    }
    if (reap(transfers)) break;
    throw_if_failed(transfers, timeout, deadline, grace);
    if (options_.interrupt && !on_worker && next_interrupt.passed()) {
      options_.interrupt();
      next_interrupt = Deadline(kInterruptPeriod);
    }
    if (!moved) sleep();
  }
  started_.pop_front();
}

void Link::read_goodbyes() {
  for (Peer& peer : peers_) {
    if (peer.goodbye_request == nullptr) continue;
    const Status status = ucp_.request_check_status(peer.goodbye_request);
    if (status == Status::in_progress) continue;
    peer.left = status == Status::ok;
    ucp_.request_free(std::exchange(peer.goodbye_request, nullptr));
  }
}

void Link::throw_if_failed(const Transfers& transfers, Seconds timeout, const Deadline& deadline,
                           std::optional<Deadline>& grace) {
  if (cancelled_) report({}, "closed the group");
  read_goodbyes();
  bool gone = false;
  for (const Transfer& transfer : transfers) {
    if (transfer.status == Status::truncated) {
      throw IntegrityError(concat("a message from rank ", transfer.rank,
                                  " must fit its room on this rank exactly, and does not"));
    }
    const Peer& peer = peers_[transfer.rank];
    gone = gone || transfer.request == nullptr || peer.broken || peer.left;
  }
  if (gone && !grace) grace.emplace(kGrace);
  if (gone && (grace->passed() || deadline.passed()))
    report(lost_ranks(transfers), "exited or left the group");
  if (!deadline.passed()) return;
  std::set<int> silent;
  for (const Transfer& transfer : transfers) silent.insert(transfer.rank);
  report({silent.begin(), silent.end()}, concat("did not answer within ", timeout.count(), " s"));
}

/// Those that went without a word, or that others blame. Failing that, those that have left.
std::vector<int> Link::lost_ranks(const Transfers& transfers) const {
  std::set<int> lost;
  std::set<int> left;
  for (int other = 0; other < size(); ++other) {
    const Peer& peer = peers_[other];
    if (peer.broken && !peer.left) lost.insert(other);
    if (!peer.left) continue;
    left.insert(other);
    for (const std::int32_t blamed : peer.goodbye) {
      if (blamed > 0 && blamed <= size() && blamed - 1 != rank()) lost.insert(blamed - 1);
    }
  }
  if (lost.empty()) lost = std::move(left);
  if (lost.empty()) {
    for (const Transfer& transfer : transfers) {
      if (transfer.request == nullptr) lost.insert(transfer.rank);
    }
  }
  return {lost.begin(), lost.end()};
}

void Link::report(std::vector<int> ranks, const std::string& what) {
  std::string who = ranks.empty() ? "a rank" : "rank";
  if (ranks.size() > 1) who += 's';
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    who += concat(i > 0 ? ", " : " ", ranks[i]);
    if (i < goodbye_.size()) goodbye_[i] = ranks[i] + 1;
  }
  throw PeerLost(concat(who, " ", what), std::move(ranks));
}

void Link::settle(Transfers& transfers, Seconds patience) {
  const Deadline deadline(patience);
  const auto lasts = [](const Transfer& one) { return one.request != nullptr; };
  while (!reap(transfers) && std::ranges::any_of(transfers, lasts) && !deadline.passed()) {
    if (ucp_.worker_progress(worker_) == 0) std::this_thread::sleep_for(100us);
  }
}

void Link::disconnect() noexcept {
  if (worker_ == nullptr) return;
  const bool orderly = started_.empty() && !cancelled_;
  const auto send = orderly ? ucp_.tag_send_sync_nbx : ucp_.tag_send_nbx;
  Transfers rest;
  read_goodbyes();
  for (int other = 0; other < size(); ++other) {
    const Peer& peer = peers_[other];
    if (peer.endpoint == nullptr || peer.broken || peer.left) continue;
    add(rest, other,
        send(peer.endpoint, goodbye_.data(), sizeof goodbye_,
             kGoodbyeTag | static_cast<Tag>(rank()), &kPlain));
  }
  settle(rest, orderly ? kLinger : kGrace);

  for (const Transfers& transfers : started_)
    rest.insert(rest.end(), transfers.begin(), transfers.end());
  started_.clear();
  for (int other = 0; other < size(); ++other) add(rest, other, peers_[other].goodbye_request);
  for (const Transfer& transfer : rest) {
    if (transfer.request != nullptr) ucp_.request_cancel(worker_, transfer.request);
  }
  for (int other = 0; other < size(); ++other) {
    if (Endpoint* endpoint = peers_[other].endpoint)
      add(rest, other, ucp_.ep_close_nbx(endpoint, &kForce));
  }
  settle(rest, kLinger);
  // UCX would print a warning for each message that nobody has asked for.
  MessageInfo info;
  while (void* message = ucp_.tag_probe_nb(worker_, 0, 0, 1, &info))
    add(rest, rank(), ucp_.tag_msg_recv_nbx(worker_, nullptr, 0, message, &kPlain));
  for (const Transfer& transfer : rest) {
    if (transfer.request != nullptr) ucp_.request_free(transfer.request);
  }
  ucp_.worker_destroy(std::exchange(worker_, nullptr));
  context_ = nullptr;
}

}  // namespace tokenferry::fabric::ucx
