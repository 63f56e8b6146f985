#pragma once

#include <deque>
#include <memory>

#include "kv/client/cpu/coder.hpp"
#include "kv/client/mover.hpp"
#include "kv/client/torch/requests.hpp"

namespace tokenferry::kv::torch {

inline Mark& mark_of(const device::Event& event) { return *static_cast<Mark*>(event.get()); }

/// Moves records through a worker's slots. Plain ones are copied between the pool and the device
/// as they are. The host makes or opens all others in a slot's pinned buffer, while the device
/// works on the slots beside it.
class TorchMover final : public Mover {
 public:
  /// `direct` allows the first way: the device reaches the pool, and nothing is sealed.
  TorchMover(const MoverOptions& options, std::shared_ptr<DeviceQueue> queue, bool direct);
  TorchMover(const TorchMover&) = delete;
  TorchMover& operator=(const TorchMover&) = delete;
  ~TorchMover() override;

  void begin(const Pass& pass, const device::Event& ready) override;
  void move(std::size_t item, const device::Event& done,
            const std::atomic<bool>& cancelled) override;
  void end(const device::Event& end) override;
  [[nodiscard]] record::Cipher cipher() const override { return HostCoder::kCipher; }
  /// The worker has two more buffers on the device, in which it orders pages.
  [[nodiscard]] std::int64_t staging_bytes() const override { return (kSlots + 2) * slot_bytes_; }

 private:
  struct SlotPiece : Piece {
    int slot;
    bool direct = false;
  };

  Handle load(SlotPiece piece);
  Handle save(SlotPiece piece);
  void store_oldest();
  /// Has the host make or open the piece's records in its slot.
  void code(const SlotPiece& piece);
  void reach(int slot);
  [[nodiscard]] const Layer& layer_of(const SlotPiece& piece) const;
  [[nodiscard]] SlotLayout layout_of(const SlotPiece& piece) const;
  [[nodiscard]] std::shared_ptr<DeviceRequest> request_for(const SlotPiece& piece) const;

  Seconds timeout_;
  std::shared_ptr<DeviceQueue> queue_;
  bool direct_;
  std::int64_t slot_bytes_;
  Handle buffers_owner_;
  std::byte* buffers_ = nullptr;
  bool buffers_used_ = false;
  HostCoder coder_;
  const Pass* pass_ = nullptr;
  std::vector<std::int64_t> first_ids_;  // Among the worker's, by batch.
  RecordBatch* batch_ = nullptr;         // Of the item at hand, as is the next.
  std::int64_t first_id_ = 0;
  bool begun_ = false;
  int next_slot_ = 0;
  std::deque<SlotPiece> held_back_;  // A save's pieces that are on their way to the host.
};

}  // namespace tokenferry::kv::torch
