#include "kv/client/mover.hpp"

#include "kv/client/cpu/coder.hpp"

namespace tokenferry::kv {
namespace {

class CpuMover final : public Mover {
 public:
  void begin(const Pass& pass, const device::Event& /*ready*/) override {
    pass_ = &pass;
    std::int64_t bytes = 0;
    for (const RecordBatch& batch : pass.batches)
      bytes += batch.chunks() * batch.layout().chunk_raw_bytes;
    stores_ = device::stores_for(bytes);
  }

  void move(std::size_t item, const device::Event& /*done*/,
            const std::atomic<bool>& cancelled) override {
    RecordBatch& batch = *pass_->items[item].batch;
    const std::size_t layer = pass_->items[item].layer;
    const HostTask task{
        batch,         layer,   0,        batch.chunks(), batch.layout().layers[layer],
        batch.pages(), stores_, cancelled};
    batch.loading() ? coder_.load(task) : coder_.save(task);
  }

  void end(const device::Event& /*end*/) override {}

  [[nodiscard]] record::Cipher cipher() const override { return HostCoder::kCipher; }

 private:
  HostCoder coder_;
  const Pass* pass_ = nullptr;
  device::Stores stores_ = device::Stores::cached;
};

}  // namespace

std::unique_ptr<Mover> cpu_mover(const MoverOptions& /*options*/) {
  return std::make_unique<CpuMover>();
}

}  // namespace tokenferry::kv
