#include "kv/client/mover.hpp"

#include "kv/client/cpu/coder.hpp"

namespace tokenferry::kv {
namespace {

class CpuMover final : public Mover {
 public:
  void begin(RecordBatch& batch, const device::Event& /*ready*/) override {
    batch_ = &batch;
    stores_ = device::stores_for(batch.chunks() * batch.layout().chunk_raw_bytes);
  }

  void move(std::size_t layer, const device::Event& /*done*/,
            const std::atomic<bool>& cancelled) override {
    const Layer& views = batch_->layout().layers[layer];
    const HostTask task{*batch_, layer,           0,       batch_->chunks(),
                        views,   batch_->pages(), stores_, cancelled};
    batch_->loading() ? coder_.load(task) : coder_.save(task);
  }

  void end(const device::Event& /*end*/) override {}

 private:
  HostCoder coder_;
  RecordBatch* batch_ = nullptr;
  device::Stores stores_ = device::Stores::cached;
};

}  // namespace

std::unique_ptr<Mover> cpu_mover(const MoverOptions& /*options*/) {
  return std::make_unique<CpuMover>();
}

}  // namespace tokenferry::kv
