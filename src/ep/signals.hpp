#pragma once

#include "ep/header.hpp"
#include "fabric/local/flags.hpp"

// How the ranks of a static exchange keep in step. All of its state is on the device, so a graph
// can replay it, and the CPU runs the same functions.
//
// Calls are numbered from 1. A call goes one of two ways: out to the experts, or back. The sender
// waits until each peer has read its last call that went the same way, writes its rows, and then
// writes a header and the call's number into each peer's window. So a rank polls only its own.
namespace tokenferry::ep {

/// Folds a number into a fingerprint. It tells honest mistakes apart, no more.
TF_HOST_DEVICE constexpr std::uint64_t mix(std::uint64_t fingerprint, std::int64_t number) {
  const std::uint64_t product =
      (fingerprint + static_cast<std::uint64_t>(number) + 1) * 0x9e3779b97f4a7c15ULL;
  return product ^ (product >> 32U);
}

/// What all ranks must agree on in one call.
struct CallHeader {
  /// Of the other fields. A peer that disagrees may be rewriting those, so only this is compared.
  std::uint64_t fingerprint;
  std::int64_t number;
  std::int64_t dispatch;  ///< The number of the call whose routing it follows.
  std::uint64_t format;
  Call call;
  bool weighted;
};

/// What one peer writes at the start of this rank's window.
struct alignas(128) PeerFlags {
  std::int64_t sent;     ///< Its last call.
  std::int64_t read[2];  ///< By way: the last call whose rows it has finished reading.
  CallHeader headers[2];
};

/// Where this rank writes for one peer.
struct Link {
  PeerFlags* flags;
  std::int32_t* counts;
  Slot* slots;
  std::byte* rows;
  std::byte* replies;
  std::int64_t
      agreed[2];  ///< By way: the last call in which the two agreed, and so exchanged rows.
};

/// A rank's own state.
struct Progress {
  std::int64_t calls;
  CallHeader current[2];  ///< By way: the call that is under way.
  /// Twice the number of the last combine whose peers a block has waited for; 1 more if it sent the
  /// other blocks away.
  std::int64_t checked;
  std::uint32_t open[2];   ///< By way: whether a call has sent, and has yet to receive.
  std::uint32_t started;   ///< Blocks of the running kernel.
  std::uint32_t finished;  ///< Likewise.
  std::uint32_t broken;    ///< A peer is lost, so nothing more is sent or waited for.
  std::int32_t differing;  ///< One more than a peer that has made another call just now.
  std::int32_t failed;     ///< The call being received lacks a peer's rows, so its results are NaN.
};

/// Kept with a dispatch's routing, for the calls that follow it.
struct Origin {
  std::int64_t number;
  std::int32_t failed;
};

/// What only a kernel could see, in pinned memory, for `check`.
struct Faults {
  struct alignas(8) Overflow {
    std::int32_t rank = -1;
    std::int32_t rows = 0;
  };

  BadId bad{-1, 0};
  Overflow overflow;
  std::int32_t differing = -1;
  CallHeader mine{};
  CallHeader theirs{};
};

/// One call's view of all that. Without `links` a kernel neither signals nor waits.
struct Signals {
  Link* links;             ///< [ranks]
  const PeerFlags* flags;  ///< [ranks], in this rank's window.
  Progress* progress;
  Origin* origin;
  Faults* faults;
  fabric::FlagPage* page;  ///< This rank's, in host memory. Null on the CPU.
  std::int64_t timeout_ns;
  std::uint64_t format;
  int rank;
  int ranks;
  Call call;
  bool weighted;
  /// Whether all links name the same counts, slots and rows: in host memory one copy serves all.
  bool one_copy;

  [[nodiscard]] TF_HOST_DEVICE bool on() const { return links != nullptr; }
  [[nodiscard]] TF_HOST_DEVICE int way() const { return call == Call::combine ? 1 : 0; }
  [[nodiscard]] TF_HOST_DEVICE std::int64_t number() const {
    return progress->current[way()].number;
  }
  /// Destinations are numbered from the next rank on.
  [[nodiscard]] TF_HOST_DEVICE int peer(int destination) const {
    return (rank + 1 + destination) % ranks;
  }
  [[nodiscard]] TF_HOST_DEVICE bool failed() const { return on() && progress->failed != 0; }

  // To send.
  [[nodiscard]] TF_HOST_DEVICE bool has_read(int peer) const {
    return fabric::observe(flags[peer].read[way()]) >= links[peer].agreed[way()];
  }
  TF_HOST_DEVICE void count_call() const {
    const std::int64_t number = ++progress->calls;
    const std::int64_t dispatch = call == Call::dispatch ? number : origin->number;
    const std::uint64_t kind = mix(mix(format, static_cast<int>(call)), weighted ? 1 : 0);
    progress->current[way()] = {
        mix(mix(kind, number), dispatch), number, dispatch, format, call, weighted};
  }
  TF_HOST_DEVICE void signal_sent(int peer) const {
    copy_header(links[peer].flags->headers[way()], progress->current[way()]);
    fabric::publish(links[peer].flags->sent, number());
  }

  // To receive.
  [[nodiscard]] TF_HOST_DEVICE bool has_sent(int peer) const {
    return fabric::observe(flags[peer].sent) >= number();
  }
  /// For a peer that has sent.
  TF_HOST_DEVICE void compare(int peer) const {
    if (relaxed(flags[peer].headers[way()].fingerprint) == progress->current[way()].fingerprint) {
      links[peer].agreed[way()] = number();
    } else {
      progress->differing = peer + 1;
    }
  }
  /// Whether that rank's part of this call may be read.
  [[nodiscard]] TF_HOST_DEVICE bool present(int source) const {
    return source == rank || links[source].agreed[way()] == number();
  }
  /// Once all peers have been compared.
  TF_HOST_DEVICE void conclude() const {
    const int peer = progress->differing - 1;
    const bool inherited = call != Call::dispatch && origin->failed != 0;
    progress->failed = peer >= 0 || progress->broken != 0 || inherited ? 1 : 0;
    progress->differing = 0;
    if (call == Call::dispatch && origin != nullptr) *origin = {number(), progress->failed};
    if (peer < 0) return;
    const CallHeader* theirs = flags[peer].headers;
    faults->differing = peer;
    faults->mine = progress->current[way()];
    copy_header(faults->theirs, theirs[relaxed(theirs[0].number) == number() ? 0 : 1]);
  }
  TF_HOST_DEVICE void signal_read(int peer) const {
    fabric::publish(links[peer].flags->read[way()], number());
  }

  // A header may be read while a peer that disagrees writes it.
  template <class Word>
  TF_HOST_DEVICE static Word relaxed(const Word& word) {
#ifdef __CUDA_ARCH__
    return *static_cast<const volatile Word*>(&word);
#else
    return __atomic_load_n(&word, __ATOMIC_RELAXED);
#endif
  }
  TF_HOST_DEVICE static void copy_header(CallHeader& to, const CallHeader& from) {
    for (std::size_t i = 0; i < sizeof(CallHeader) / 8; ++i) {
      const std::uint64_t word = relaxed(reinterpret_cast<const std::uint64_t*>(&from)[i]);
#ifdef __CUDA_ARCH__
      reinterpret_cast<std::uint64_t*>(&to)[i] = word;
#else
      __atomic_store_n(reinterpret_cast<std::uint64_t*>(&to) + i, word, __ATOMIC_RELAXED);
#endif
    }
  }
};

}  // namespace tokenferry::ep
