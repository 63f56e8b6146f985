#include "fabric/local/signal_flags.hpp"

#include <cstdio>
#include <utility>

namespace tokenferry::fabric {

using namespace std::chrono_literals;

SignalFlags::SignalFlags(device::Backend& backend, std::vector<std::shared_ptr<Window>> pages,
                         int rank, const Mailboxes& mailboxes, End end)
    : backend_(backend),
      pages_(std::move(pages)),
      rank_(rank),
      mailboxes_(mailboxes),
      end_(std::move(end)),
      watches_(pages_.size()),
      watchdog_([this] { watch(); }) {}

SignalFlags::~SignalFlags() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  stop_.notify_all();
  watchdog_.join();
}

FlagPage& SignalFlags::page(int rank) const {
  return *reinterpret_cast<FlagPage*>(pages_[rank]->host_data());
}

FlagPage* SignalFlags::on_device(int rank) const {
  return reinterpret_cast<FlagPage*>(pages_[rank]->data());
}

void SignalFlags::signal(int flag, std::uint32_t count, Stream stream) {
  backend_.signal(&on_device(rank_)->flags[flag].count, count, stream);
}

void SignalFlags::await(int rank, int flag, std::uint32_t count, Stream stream) {
  // Raised even for a flag that is there, or it would fall half the range behind and seem ahead.
  auto& awaited = watches_[rank][flag].awaited;
  for (auto old = awaited.load(); !reached(old, count);) {
    if (awaited.compare_exchange_weak(old, count)) break;
  }
  if (reached(observe(page(rank).flags[flag].count), count)) return;
  backend_.await(&on_device(rank)->flags[flag].count, count, stream);
}

void SignalFlags::release() { publish(page(rank_).ended, 1); }

void SignalFlags::notice_losses() {
  for (const int rank : mailboxes_.members()) {
    if (observe(page(rank).forced) == 0) continue;
    end_(rank == rank_ ? PeerLost("the other ranks gave up waiting for this one", {})
                       : mailboxes_.loss("exchange", {rank}));
  }
  notice_kernels_loss();
}

void SignalFlags::notice_kernels_loss() {
  const auto lost = static_cast<int>(observe(page(rank_).lost)) - 1;
  if (lost < 0 || observe(page(rank_).ended) != 0) return;
  const PeerLost why =
      lost == rank_
          ? PeerLost("a graph was replayed while a call of its group was under way", {lost})
          : mailboxes_.loss("exchange", {lost});
  // A program that only replays graphs makes no call that could raise.
  if (!told_.exchange(true)) {
    std::fprintf(stderr, "tokenferry: rank %d: %s; results are NaN from now on\n", rank_,
                 why.what());
  }
  end_(why);
  release();
}

void SignalFlags::inspect(int rank, int flag) {
  Watch& watch = watches_[rank][flag];
  const auto awaited = watch.awaited.load();
  const auto count = [&] { return observe(page(rank).flags[flag].count); };
  const auto now = Deadline::Clock::now();
  const std::uint32_t seen = count();
  if (std::exchange(watch.seen, seen) != seen || reached(seen, awaited)) watch.since = now;
  if (reached(seen, awaited)) return;
  const bool lost = observe(page(rank).forced) != 0 ||
                    now - watch.since > mailboxes_.wait_policy().timeout || mailboxes_.gone(rank);
  // A second look: a rank may raise its last flag and go at once, which is no loss.
  if (!lost || reached(count(), awaited)) return;
  end_(mailboxes_.loss("exchange", {rank}));
  release();
  // A stream looks at the flag alone. The mark comes first, for the others that it releases.
  publish(page(rank).forced, 1);
  publish(page(rank).flags[flag].count, awaited);
}

void SignalFlags::watch() {
  std::unique_lock lock(mutex_);
  while (!stop_.wait_for(lock, 20ms, [this] { return stopping_; })) {
    for (const int rank : mailboxes_.members()) {
      if (rank == rank_) continue;
      if (mailboxes_.gone(rank)) publish(page(rank_).gone[rank], 1);
      for (int flag = 0; flag < kFlags; ++flag) inspect(rank, flag);
    }
    notice_kernels_loss();
  }
}

}  // namespace tokenferry::fabric
