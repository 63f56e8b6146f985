#include "kv/mover.hpp"

#include <iterator>
#include <utility>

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
      // Each run is copied once the next is known, so that the copy can fetch ahead.
      Run pending;
      for (const PageView& part : layer.parts) {
        const auto runs = static_cast<std::uint32_t>(part.page_bytes / part.run_bytes);
        for (auto i = begin; i < end && !cancelled; ++i) {
          const std::int64_t position = pages_->skipped + i;
          std::byte* page = part.page(pages_->ids[i]);
          std::byte* stored =
              pool_.at(records[position / chunk_pages_]) + part.in_record(position % chunk_pages_);
          for (std::uint32_t run = 0; run < runs; ++run, stored += part.run_bytes) {
            Run next{stored, page + part.run_offset(run), part.run_bytes};
            if (direction_ == Direction::save) std::swap(next.from, next.to);
            copy(std::exchange(pending, next), next.from);
          }
        }
      }
      copy(pending, nullptr);
      vectors_.fence();
    });
  }

  void mark(const device::Event& /*event*/) override {}

 private:
  struct Run {
    std::byte* from = nullptr;
    std::byte* to = nullptr;
    std::int64_t bytes = 0;
  };

  void copy(const Run& run, const std::byte* next) const {
    if (run.bytes > 0) vectors_.copy({run.from, &run.to, 1, run.bytes, next}, stores_);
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
