#pragma once

#include <algorithm>
#include <fstream>
#include <numeric>

#include "kv/hardware.hpp"

namespace tokenferry::kv {

/// A sealed store on a GPU. Each layer has keys and values in BF16, and a chunk is 16 pages of
/// each.
///
/// The values are tiled from `kv-smollm2.bf16`: the first 16,384 keys and values of layer 17 of
/// Hugging Face's SmolLM2-135M-Instruct (Apache-2.0), cut from `tokenferry bench sample`'s file.
struct RealKv {
  using Values = stand_in::Vector<std::uint16_t>;
  static constexpr std::int64_t kChunkPages = 16;
  static constexpr std::int64_t kSampleValues = 16384;

  struct Shape {
    std::int64_t layers;
    std::int64_t chunks;
    std::int64_t page_values = kSampleValues / kChunkPages;  ///< So that a tensor has one segment.
    std::int64_t staging_bytes = 0;
  };

  Shape shape;
  Values values;
  Values saved;
  std::vector<std::int32_t> ids;  ///< The tokens too.
  TestHardware hardware{true, shape.staging_bytes, PinnedPool::kPinBytes};
  stand_in::Gpu gpu;
  std::unique_ptr<Store> store;

  /// Saves all pages, and then clears them.
  explicit RealKv(Shape shape, KVStoreOptions options = {.model = "m", .capacity = 16 << 20})
      : shape(shape), ids(shape.chunks * kChunkPages) {
    std::vector<std::uint16_t> sample(2 * kSampleValues);
    std::ifstream file(TF_TEST_DATA "/kv-smollm2.bf16", std::ios::binary);
    EXPECT_TRUE(file.read(reinterpret_cast<char*>(sample.data()), 4 * kSampleValues));
    const std::int64_t size = std::ssize(ids) * shape.page_values;
    values.resize(2 * shape.layers * size);
    Pages pages(shape.layers);
    for (std::int64_t tensor = 0; tensor < 2 * shape.layers; ++tensor) {
      for (std::int64_t i = 0; i < size; ++i) {
        // No two records are alike.
        const std::int64_t at = i + (192 * ((i / kSampleValues) + (7 * tensor)));
        values[(tensor * size) + i] = sample[(tensor % 2 * kSampleValues) + (at % kSampleValues)];
      }
      pages[tensor / 2].push_back(hardware.on_device(TensorView::contiguous(
          &values[tensor * size], kBFloat16, {std::ssize(ids), shape.page_values})));
    }
    std::iota(ids.begin(), ids.end(), 0);
    options.page_tokens = 1;
    options.chunk_tokens = kChunkPages;
    store = std::make_unique<Store>(pages, options, hardware.get());
    made = gpu.take_counts();
    store->save(ids, ids, {}, {}).wait();
    saving = gpu.take_counts();
    saved = values;
    clear();
  }

  void clear() { std::ranges::fill(values, 0xabcd); }
  [[nodiscard]] bool untouched() const {
    return std::ranges::count(values, 0xabcd) == std::ssize(values);
  }

  [[nodiscard]] Transfer load(Stream stream = {}) const {
    return store->load(store->lookup(ids, {}), ids, {.stream = stream});
  }

  /// Runs all that can run, of a load that cannot end yet and whose layers are all queued.
  void run_what_can(const Transfer& load) const {
    const Stream stream = gpu.new_stream();
    load.wait_layer(shape.layers - 1, stream);
    const auto backend = device::open_backend(gpu.device());
    const device::Event end = backend->make_event();
    backend->record(end, stream);
    for (int i = 0; i < 200; ++i) ASSERT_FALSE(backend->passed(end));  // Each query runs some work.
  }

  /// Closes the store, which waits for launches that outlive their transfer.
  [[nodiscard]] stand_in::Counts close() const {
    store->close();
    return gpu.take_counts();
  }

  stand_in::Counts made;
  stand_in::Counts saving;
};

}  // namespace tokenferry::kv
