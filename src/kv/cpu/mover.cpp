#include "kv/mover.hpp"

#include "kv/cpu/coder.hpp"

namespace tokenferry::kv {
namespace {

class CpuMover final : public Mover {
 public:
  explicit CpuMover(const MoverOptions& options)
      : direction_(options.direction), coder_(options.pool) {}

  void begin(Shipment& shipment, const device::Event& /*ready*/) override {
    shipment_ = &shipment;
    stores_ = device::stores_for(shipment.chunks() * shipment.layout().chunk_raw_bytes);
  }

  void move(std::size_t layer, const device::Event& /*done*/,
            const std::atomic<bool>& cancelled) override {
    const HostPiece piece{.shipment = *shipment_,
                          .layer = layer,
                          .first = 0,
                          .end = shipment_->chunks(),
                          .views = shipment_->layout().layers[layer],
                          .pages = shipment_->pages(),
                          .stores = stores_,
                          .cancelled = cancelled};
    direction_ == Direction::load ? coder_.load(piece) : coder_.save(piece);
  }

  void end(const device::Event& /*end*/) override {}

 private:
  Direction direction_;
  HostCoder coder_;
  Shipment* shipment_ = nullptr;
  device::Stores stores_ = device::Stores::cached;
};

}  // namespace

std::unique_ptr<Mover> cpu_mover(const MoverOptions& options) {
  return std::make_unique<CpuMover>(options);
}

}  // namespace tokenferry::kv
