#pragma once

#include "ep/steps.hpp"
#include "fabric/harbour.hpp"
#include "fabric/network/network.hpp"

namespace tokenferry::ep {

/// One operation's buffers and tables, between its start and its finish.
struct Passage {
  fabric::Berth* berth = nullptr;
  fabric::Space outbox{};
  device::Scratch landing;        ///< For replies from other hosts.
  std::vector<std::byte> tables;  ///< A dispatch's `Tables`; for other calls only the peers.

  Peer* peers() { return reinterpret_cast<Peer*>(tables.data()); }
};

/// The bytes of slots that go with each row.
inline std::int64_t slots_bytes(const Operation& operation) {
  return operation.making ? operation.routing->shape.top_k * std::int64_t{sizeof(Slot)} : 0;
}

/// The part of an operation that goes between hosts. It runs in the harbour's middle stage.
class Crossing {
 public:
  Crossing(const Context& context, const Steps& steps, std::unique_ptr<fabric::Network> network);

  void gather(const char* operation, std::span<const std::byte> mine, std::span<std::byte> all);
  /// Throws IntegrityError for counts that no rank could have.
  void inspect(const Shape& shape, Notes notes) const;

  /// Sends this rank's tokens, and lands others' where the ranks of this host can read them.
  void go_out(const Operation& operation, Passage& passage, fabric::Harbour& harbour, Notes notes);
  /// Trades letters with the neighbours, and makes sure that they got the same `notes`.
  void meet(const char* operation, Passage& passage, fabric::Harbour& harbour,
            std::span<const std::byte> notes);
  /// Sends replies, and this host's sums, for which the passage has the neighbours' rows. Returns
  /// where the replies to this rank have landed.
  const std::byte* come_back(const Operation& operation, Passage& passage,
                             fabric::Harbour& harbour);

  [[nodiscard]] std::int64_t sent_bytes() const { return network_->counters().wire_sent; }
  void cancel() { network_->cancel(); }
  void close() { network_->close(); }

 private:
  void inspect_landed(const Routing& routing, Notes notes, const std::byte* header, Stream stream);

  const Context& context_;
  const Steps& steps_;
  std::unique_ptr<fabric::Network> network_;
  device::Memory peers_;
  device::Memory slots_;  // Pinned.
  std::int64_t slots_room_ = 0;
};

}  // namespace tokenferry::ep
