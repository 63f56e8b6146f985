#pragma once

#include <deque>
#include <mutex>
#include <optional>

#include "ep/launches.hpp"
#include "fabric/local/local_exchange.hpp"
#include "fabric/network/network.hpp"

namespace tokenferry::ep {

/// One operation's buffers and tables, between its start and its finish.
struct CallBuffers {
  fabric::BufferSlot* buffer = nullptr;
  fabric::Space outbox{};
  device::Scratch receive_buffer;  ///< For replies from other hosts.
  std::vector<std::byte> tables;   ///< A dispatch's `Tables`; for other calls only the peers.
  bool found_neighbours = false;   ///< Whether those have the neighbours' replies yet.
  bool summed = false;             ///< Whether this host's sums for other hosts are made.

  Peer* peers() { return reinterpret_cast<Peer*>(tables.data()); }
};

/// The bytes of slots that go with each row.
inline std::int64_t slots_bytes(const Operation& operation) {
  return operation.new_routing ? operation.routing->shape.top_k * std::int64_t{sizeof(Slot)} : 0;
}

/// The part of an operation that goes between hosts. It runs in the local exchange's middle stage.
class NetworkStage {
 public:
  NetworkStage(const Context& context, const Launches& launches, fabric::LocalExchange& local,
               std::unique_ptr<fabric::Network> network);

  /// All-gathers the headers: those of this host through its memory, and the others by the network.
  /// Rows that are few go in the same messages. `find_neighbours` is as before `send_back`, and is
  /// called only if sums for other hosts go too.
  void gather_headers(const Operation& operation, CallBuffers& buffers,
                      std::span<const std::byte> mine, std::span<std::byte> all,
                      const std::function<void()>& find_neighbours);
  /// Sends this rank's tokens, and receives others' where the ranks of this host can read them.
  void send_to_experts(const Operation& operation, CallBuffers& buffers, Headers headers);
  /// All-gathers this host's buffer descriptors, and checks that its ranks got the same `headers`.
  void share_descriptors(const char* operation, CallBuffers& buffers,
                         std::span<const std::byte> headers);
  /// Sends replies, and this host's sums, for which `buffers` has the neighbours' rows. Returns
  /// where the replies to this rank have arrived.
  const std::byte* send_back(const Operation& operation, CallBuffers& buffers);

  [[nodiscard]] fabric::Network& network() const { return *network_; }
  /// Any thread may ask.
  std::vector<Flight> flights();

 private:
  using Extents = std::vector<fabric::PeerRows>;

  /// Whether the sums that this rank makes for its host would go with the headers.
  [[nodiscard]] bool sums_are_small(const Operation& operation) const;
  /// Room for the replies from other hosts, and behind those for this host's sums.
  std::byte* reply_space(const Operation& operation, CallBuffers& buffers);
  void add_relays(const Operation& operation, CallBuffers& buffers);
  Extents replies_out(const Operation& operation, CallBuffers& buffers);
  void all_to_all(const Operation& operation, CallBuffers& buffers, const Extents& sends,
                  const Extents& receives);
  void validate_received(const Routing& routing, Headers headers, const std::byte* metadata,
                         Stream stream);

  const Context& context_;
  const Launches& launches_;
  fabric::LocalExchange& local_;
  std::unique_ptr<fabric::Network> network_;
  device::Memory peers_;
  fabric::Buffer slots_{context_.backend(), fabric::MemoryKind::host};
  std::optional<observe::Time>
      rows_left_;  // When the call's rows went with its header, if any did.
  std::mutex flights_mutex_;
  std::deque<Flight> flights_;
};

}  // namespace tokenferry::ep
