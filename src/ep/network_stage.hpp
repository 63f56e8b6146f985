#pragma once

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

  /// Sends this rank's tokens, and receives others' where the ranks of this host can read them.
  void send_to_experts(const Operation& operation, CallBuffers& buffers, Headers headers);
  /// All-gathers this host's buffer descriptors, and checks that its ranks got the same `headers`.
  void share_descriptors(const char* operation, CallBuffers& buffers,
                         std::span<const std::byte> headers);
  /// Sends replies, and this host's sums, for which `buffers` has the neighbours' rows. Returns
  /// where the replies to this rank have arrived.
  const std::byte* send_back(const Operation& operation, CallBuffers& buffers);

  [[nodiscard]] fabric::Network& network() const { return *network_; }

 private:
  void validate_received(const Routing& routing, Headers headers, const std::byte* metadata,
                         Stream stream);

  const Context& context_;
  const Launches& launches_;
  fabric::LocalExchange& local_;
  std::unique_ptr<fabric::Network> network_;
  device::Memory peers_;
  fabric::Buffer slots_{context_.backend(), fabric::MemoryKind::host};
};

}  // namespace tokenferry::ep
