#pragma once

#include "ep/steps.hpp"
#include "fabric/harbour.hpp"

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

class Crossing {
 public:
  virtual ~Crossing() = default;
  [[nodiscard]] virtual bool relays(std::int64_t tokens) const = 0;
  [[nodiscard]] virtual bool pays_to_hide(std::int64_t bytes) const = 0;
  virtual void gather(const char* operation, std::span<const std::byte> mine, std::span<std::byte> all) = 0;
  virtual void check_counts(const Shape& shape, Notes notes) const = 0;
  virtual void go_out(const Operation& operation, Passage& passage, fabric::Harbour& harbour, Notes notes) = 0;
  virtual const std::byte* come_back(const Operation& operation, Passage& passage, fabric::Harbour& harbour) = 0;
  virtual void add_stats(ExpertGroupStats& stats) = 0;
  virtual void close() = 0;
};

}  // namespace tokenferry::ep
