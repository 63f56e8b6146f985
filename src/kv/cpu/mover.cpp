#include "kv/mover.hpp"

#include <iterator>

#include "core/environment.hpp"
#include "core/thread_pool.hpp"
#include "device/cpu/vectors.hpp"

namespace tokenferry::kv {
namespace {

/// Copies straight between pages and records.
class CpuMover final : public Mover {
 public:
  explicit CpuMover(const MoverOptions& options)
      : direction_(options.direction),
        pool_(options.pool),
        chunk_pages_(options.layout.chunk_pages),
        chunk_bytes_(options.layout.chunk_raw_bytes),
        threads_(environment::threads()),
        vectors_(device::supported_vectors().front()) {}

  void begin(const PageList& pages, const device::Event& /*ready*/) override {
    pages_ = &pages;
    stores_ = device::stores_for(std::ssize(pages.ids) * chunk_bytes_ / chunk_pages_);
  }

  void move(const Layer& layer, std::span<const std::int64_t> records,
            const std::atomic<bool>& cancelled) override {
    const auto page_bytes = layer.payload_bytes / chunk_pages_;
    threads_.for_ranges(std::ssize(pages_->ids), page_bytes, [&](auto begin, auto end) {
      for (const PageView& part : layer.parts) {
        for (auto i = begin; i < end && !cancelled; ++i) {
          const std::int64_t position = pages_->skipped + i;
          std::byte* record = pool_.at(records[position / chunk_pages_]);
          move_page(part, part.page(pages_->ids[i]),
                    record + part.in_record(position % chunk_pages_));
        }
      }
      vectors_.fence();
    });
  }

  void mark(const device::Event& /*event*/) override {}

 private:
  void move_page(const PageView& part, std::byte* page, std::byte* stored) const {
    const auto runs = static_cast<std::uint32_t>(part.page_bytes / part.run_bytes);
    for (std::uint32_t run = 0; run < runs; ++run, stored += part.run_bytes) {
      std::byte* placed = page + part.run_offset(run);
      if (direction_ == Direction::load) {
        vectors_.copy(stored, &placed, 1, part.run_bytes, stores_);
      } else {
        vectors_.copy(placed, &stored, 1, part.run_bytes, stores_);
      }
    }
  }

  Direction direction_;
  const Pool& pool_;
  std::int64_t chunk_pages_;
  std::int64_t chunk_bytes_;
  ThreadPool threads_;
  device::Vectors vectors_;
  const PageList* pages_ = nullptr;
  device::Stores stores_ = device::Stores::cached;
};

}  // namespace

std::unique_ptr<Mover> cpu_mover(const MoverOptions& options) {
  return std::make_unique<CpuMover>(options);
}

}  // namespace tokenferry::kv
