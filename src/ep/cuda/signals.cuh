#pragma once

#include "ep/signals.hpp"

// A static exchange's signals, as parts of the kernels that move rows. Each function is for all
// threads of a block, which share the peers among them. No block waits for one of its own grid that
// has not started.
namespace tokenferry::ep {

__device__ inline std::int64_t nanoseconds() {
  std::int64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

inline constexpr std::int64_t kShortWait = 1'000'000;  // Nanoseconds.

/// Ends the group, for the watchdog to report.
__device__ inline void give_up(const Signals& signals, int blamed) {
  signals.progress->broken = 1;
  fabric::publish(signals.page->lost, blamed + 1);
}

/// Adds about 3% to a wait.
__device__ inline void back_off(std::int64_t waited) {
  __nanosleep(32 + (static_cast<unsigned>(waited < kShortWait ? waited : kShortWait) / 32));
}

/// One thread's wait. Only once it has lasted does it ask the watchdog, whose words are in host
/// memory. It looks at the flag after those: a peer may do its part and go at once.
template <class Done>
__device__ bool await_peer(const Signals& signals, int peer, const Done& done) {
  if (*static_cast<volatile std::uint32_t*>(&signals.progress->broken) != 0) return false;
  if (done()) return true;
  for (const std::int64_t start = nanoseconds();;) {
    const std::int64_t waited = nanoseconds() - start;
    const bool hopeless = waited >= kShortWait && (waited > signals.timeout_ns ||
                                                   fabric::observe(signals.page->ended) != 0 ||
                                                   fabric::observe(signals.page->gone[peer]) != 0);
    back_off(waited);
    if (done()) return true;
    if (hopeless) break;
  }
  give_up(signals, peer);
  return false;
}

template <class Step>
__device__ void each_peer(const Signals& signals, const Step& step) {
  for (int destination = threadIdx.x; destination < signals.ranks - 1; destination += blockDim.x)
    step(signals.peer(destination));
}

/// Whether this block may write for the peers. They have nearly always read long before.
__device__ inline bool await_readers(const Signals& signals) {
  if (!signals.on()) return true;
  // Only a graph's replay can find a call under way, and the host cannot know of it.
  bool free = signals.progress->open[signals.way()] == 0;
  if (!free && threadIdx.x == 0) give_up(signals, signals.rank);
  each_peer(signals, [&](int peer) {
    free = free && await_peer(signals, peer, [&] { return signals.has_read(peer); });
  });
  return __syncthreads_and(free) != 0;
}

/// True in one block, once all that every block has done is visible to other devices.
__device__ inline bool finishes_last(const Signals& signals) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence_system();
    last = atomicInc(&signals.progress->finished, gridDim.x - 1) == gridDim.x - 1;
    if (last) __threadfence_system();
  }
  return __syncthreads_or(last) != 0;
}

__device__ inline void signal_sent(const Signals& signals) {
  if (!signals.on() || !finishes_last(signals)) return;
  if (threadIdx.x == 0) {
    signals.count_call();
    signals.progress->open[signals.way()] = 1;
  }
  __syncthreads();
  if (*static_cast<volatile std::uint32_t*>(&signals.progress->broken) != 0) return;
  each_peer(signals, [&](int peer) { signals.signal_sent(peer); });
}

__device__ inline void signal_read(const Signals& signals) {
  if (!signals.on() || !finishes_last(signals)) return;
  if (threadIdx.x == 0) signals.progress->open[signals.way()] = 0;
  each_peer(signals, [&](int peer) { signals.signal_read(peer); });
}

/// For one block of a grid.
__device__ inline void await_senders(const Signals& signals) {
  each_peer(signals, [&](int peer) {
    if (await_peer(signals, peer, [&] { return signals.has_sent(peer); })) signals.compare(peer);
  });
  __syncthreads();
  if (threadIdx.x == 0) signals.conclude();
}

/// For a whole grid: the block that starts first waits for the peers, and the others for it. If a
/// peer is late they leave, because it may be waiting for a kernel that needs their SMs. Returns
/// how many blocks share the work: all, this one alone, or 0 for a block that leaves.
__device__ inline unsigned await_senders_together(const Signals& signals) {
  Progress& progress = *signals.progress;
  const std::int64_t number = signals.number();
  if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(&progress.started, gridDim.x - 1) == 0)) {
    std::int64_t checked = 0;
    while (threadIdx.x == 0 && (checked = fabric::observe(progress.checked)) / 2 != number) {
      __nanosleep(64);
    }
    return __syncthreads_or(checked % 2 != 0) ? 0 : gridDim.x;
  }
  const std::int64_t start = nanoseconds();
  bool came = true;
  each_peer(signals, [&](int peer) {
    while (came && !signals.has_sent(peer)) {
      const std::int64_t waited = nanoseconds() - start;
      came = waited < kShortWait;
      back_off(waited);
    }
  });
  const bool late = __syncthreads_and(came) == 0;
  if (late && threadIdx.x == 0) fabric::publish(progress.checked, (2 * number) + 1);
  await_senders(signals);
  if (!late && threadIdx.x == 0) fabric::publish(progress.checked, 2 * number);
  __syncthreads();
  return late ? 1 : gridDim.x;
}

}  // namespace tokenferry::ep
