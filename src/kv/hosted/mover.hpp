#pragma once

#include <deque>
#include <memory>

#include "kv/cpu/coder.hpp"
#include "kv/hosted/orders.hpp"
#include "kv/mover.hpp"

namespace tokenferry::kv::hosted {

inline Mark& mark_of(const device::Event& event) { return *static_cast<Mark*>(event.get()); }

/// Moves records through a porter's slots. Plain ones are copied between the pool and the device
/// as they are. The host makes or opens all others in a slot's pinned buffer, while the device
/// works on the slots beside it.
class HostedMover final : public Mover {
 public:
  /// `direct` allows the first way: the device reaches the pool, and nothing is sealed.
  HostedMover(const MoverOptions& options, std::shared_ptr<Orders> orders, bool direct);
  HostedMover(const HostedMover&) = delete;
  HostedMover& operator=(const HostedMover&) = delete;
  ~HostedMover() override;

  void begin(Shipment& shipment, const device::Event& ready) override;
  void move(std::size_t layer, const device::Event& done,
            const std::atomic<bool>& cancelled) override;
  void end(const device::Event& end) override;
  /// The porter has two more buffers on the device, in which it orders pages.
  [[nodiscard]] std::int64_t staging_bytes() const override { return (kSlots + 2) * slot_bytes_; }

 private:
  /// Which records a piece has.
  struct Span {
    int slot;
    std::size_t layer;
    std::int64_t first;
    std::int64_t end;
    bool direct = false;
  };

  Handle load(Span span);
  Handle save(Span span);
  void store_oldest();
  /// Has the host make or open the span's records in its slot.
  void code(const Span& span);
  void reach(int slot);
  [[nodiscard]] const Layer& layer_of(const Span& span) const;
  [[nodiscard]] Piece piece_of(const Span& span) const;
  [[nodiscard]] Order order_for(const Span& span) const;

  Direction direction_;
  const Pool& pool_;
  Seconds timeout_;
  std::shared_ptr<Orders> orders_;
  bool direct_;
  std::int64_t slot_bytes_;
  Handle buffers_owner_;
  std::byte* buffers_ = nullptr;
  bool buffers_used_ = false;
  HostCoder coder_;
  Shipment* shipment_ = nullptr;
  bool begun_ = false;
  int next_slot_ = 0;
  std::deque<Span> held_back_;  // A save's pieces that are on their way to the host.
};

}  // namespace tokenferry::kv::hosted
