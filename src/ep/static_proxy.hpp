#pragma once

#include <array>
#include <atomic>
#include <exception>
#include <map>
#include <mutex>
#include <vector>

#include "core/worker.hpp"
#include "ep/context.hpp"
#include "ep/operation.hpp"
#include "fabric/network/network.hpp"

namespace tokenferry::ep {

/// Plays the ranks of other hosts for a static exchange. Kernels write rows and flags for those
/// ranks into pinned memory, as they would into a neighbour's window. The proxy sees the flag,
/// trades the call with the other proxies, checks what has arrived, and raises the flags for which
/// the kernels wait.
///
/// On a GPU it polls from a thread of its own, since no host learns of a graph's replay. It never
/// calls the device, so no kernel that waits for it can hold it up.
///
/// It receives a call only after its own rank has sent that call, and so has read the one before
/// that went the same way. That is why no flag has to cross the network to free a buffer.
class StaticProxy {
 public:
  /// As `StaticExchange` lays them out. Addresses are the host's.
  struct Buffers {
    std::int64_t stride;
    std::int64_t most_replies;
    std::int64_t slots_at;
    std::int64_t rows_at;
    std::int64_t section_bytes;
    PeerFlags* flags;        ///< [ranks]: those that this rank's kernels wait for.
    std::byte* own_section;  ///< Where they write for all peers. Null if that is device memory.
  };

  StaticProxy(const Context& context, std::unique_ptr<fabric::Network> network, Buffers buffers);
  StaticProxy(const StaticProxy&) = delete;
  StaticProxy& operator=(const StaticProxy&) = delete;
  ~StaticProxy() { close(); }

  /// Where kernels write for `rank`. `own_section` is their address for that of the `Buffers`.
  [[nodiscard]] Link link_to(int rank, std::byte* own_section) const;
  /// Where they read what it has sent.
  [[nodiscard]] Link link_from(int rank) const;

  /// Before a kernel sends such rows. A call's header names only their format.
  void announce(const Payload& payload);
  // On the CPU the caller says when it has sent, and waits until the flags are raised.
  void post(const Operation& operation);
  void await(const Operation& operation);

  /// Leaves the network without serving another call.
  void abort();
  /// The device must be idle.
  void close();

  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  [[nodiscard]] std::int64_t sent_bytes() const { return network_->sent_bytes(); }

 private:
  using Extents = std::vector<fabric::PeerRows>;

  /// What one direction between this rank and a peer has carried in a dispatch.
  struct Traffic {
    std::vector<bool> tokens;  ///< Whether each one's row went.
    std::int64_t replies = 0;  ///< How many come back for them.
  };

  /// A dispatch, kept for the calls that follow its routing.
  struct Dispatch {
    std::int64_t number = 0;
    std::vector<Traffic> out;  ///< By the peer's place in `peers_`.
    std::vector<Traffic> in;
  };

  /// The call that is being served.
  struct Current {
    CallHeader header;
    std::int64_t stride;
    const Dispatch* routing;  ///< Null if it is too old, so that every row must travel.

    [[nodiscard]] bool dispatches() const { return header.call == Call::dispatch; }
  };

  [[nodiscard]] Link link_in(std::byte* section, std::byte* replies, PeerFlags* flags) const;
  [[nodiscard]] bool signalled() const;
  void poll();
  /// Serves the next call, or ends the group.
  void serve() noexcept;
  void trade();
  Current read_call();
  [[nodiscard]] Traffic traffic_of(const Link& link, int owner) const;
  void add_slots(Extents& extents, int rank, const Link& link) const;
  void add_rows(Extents& extents, const Current& call, std::size_t peer, bool outgoing) const;
  void send_header(const Current& call);
  void receive_routing(const std::vector<std::size_t>& agreeing);
  [[nodiscard]] std::byte* header_of(int rank) { return &headers_[rank * header_bytes_]; }
  void raise_flags(const CallHeader& own);

  const Context& context_;
  Buffers buffers_;
  std::vector<int> peers_;
  std::int64_t bytes_ = 0;
  device::Memory memory_;
  std::vector<Link> outbound_;  // By the peer's place in `peers_`, with the host's addresses.
  std::vector<Link> inbound_;
  std::size_t header_bytes_;
  std::vector<std::byte> headers_;            // By rank: a call's header, and a dispatch's counts.
  std::vector<Dispatch> dispatches_;          // By number, as a ring.
  std::unique_ptr<fabric::Network> network_;  // After the memory that it moves.

  std::mutex mutex_;
  std::map<std::uint64_t, std::int64_t> strides_;  // By format.
  std::exception_ptr failure_;
  std::atomic<std::int64_t> served_ = 0;
  std::atomic<bool> stopping_ = false;

  // Of the caller.
  bool polls_;
  bool submitting_ = false;
  std::array<std::int64_t, 2> tasks_{};  // By way.
  Worker worker_;
};

}  // namespace tokenferry::ep
