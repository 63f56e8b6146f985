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

/// One thread's wait. Only once it has lasted does it ask the watchdog, whose words are in host
/// memory. It looks at the flag after those: a peer may do its part and go at once.
template <class Done>
__device__ bool await_peer(const Signals& signals, int peer, const Done& done) {
  constexpr std::int64_t kQuiet = 1'000'000;
  if (*static_cast<volatile std::uint32_t*>(&signals.progress->broken) != 0) return false;
  if (done()) return true;
  for (const std::int64_t start = nanoseconds();;) {
    const std::int64_t waited = nanoseconds() - start;
    const bool hopeless = waited >= kQuiet && (waited > signals.timeout_ns ||
                                               fabric::observe(signals.page->ended) != 0 ||
                                               fabric::observe(signals.page->gone[peer]) != 0);
    __nanosleep(32 + static_cast<unsigned>(waited < kQuiet ? waited : kQuiet) / 32);
    if (done()) return true;
    if (hopeless) break;
  }
  signals.progress->broken = 1;
  fabric::publish(signals.page->lost, peer + 1);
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
  bool free = true;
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
  if (threadIdx.x == 0) signals.count_call();
  __syncthreads();
  if (*static_cast<volatile std::uint32_t*>(&signals.progress->broken) != 0) return;
  each_peer(signals, [&](int peer) { signals.signal_sent(peer); });
}

__device__ inline void signal_read(const Signals& signals) {
  if (!signals.on() || !finishes_last(signals)) return;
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

/// For a whole grid: the block that starts first waits for the peers, and the others for it.
__device__ inline void await_senders_together(const Signals& signals) {
  Progress& progress = *signals.progress;
  const std::int64_t number = signals.number();
  if (__syncthreads_or(threadIdx.x == 0 && atomicInc(&progress.started, gridDim.x - 1) == 0)) {
    await_senders(signals);
    if (threadIdx.x == 0) fabric::publish(progress.checked, number);
  } else if (threadIdx.x == 0) {
    while (fabric::observe(progress.checked) != number) __nanosleep(64);
  }
  __syncthreads();
}

}  // namespace tokenferry::ep
