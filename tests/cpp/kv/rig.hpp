#pragma once

#include <algorithm>
#include <numeric>
#include <random>

#include "kv/hardware.hpp"

namespace tokenferry::kv::rig {

using namespace std::chrono_literals;
using Bytes = stand_in::Vector<std::byte>;
using Ids = std::vector<std::int32_t>;

inline constexpr int kPages = 48;
inline constexpr std::ptrdiff_t kPageTokens = 2;
inline constexpr std::ptrdiff_t kChunkPages = 3;
inline constexpr std::ptrdiff_t kChunkTokens = kPageTokens * kChunkPages;

inline Ids run_of(std::int32_t first, std::size_t count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

/// A tensor of random bytes, with its dimensions in a random order in memory and gaps between.
struct Paged {
  Bytes memory;
  TensorView view;

  explicit Paged(std::mt19937& random) {
    const DType dtype = std::array{kUInt8, kBFloat16, kFloat32, kFloat64}[random() % 4];
    std::vector<std::int64_t> shape{kPages};
    for (auto dims = random() % 4; dims > 0; --dims)
      shape.push_back(std::array{1, 2, 3, 8, 16}[random() % 5]);
    view = TensorView::contiguous(nullptr, dtype, shape);
    Ids order = run_of(0, shape.size());
    std::shuffle(order.begin(), order.end() - std::array{0, 1}[random() % 2], random);
    std::int64_t stride = 1;
    for (auto i = order.size(); i-- > 0;) {
      view.strides[order[i]] = stride;
      stride *= shape[order[i]] + (random() % 4 == 0 ? 1 : 0);
    }
    memory.resize(stride * dtype.bytes());
    view.data = memory.data();
    scramble(random);
  }

  void scramble(std::mt19937& random) {
    std::ranges::generate(memory, [&] { return static_cast<std::byte>(random()); });
  }

  /// Copies a page between two images of the memory, element by element.
  void copy_page(const Bytes& from, std::int64_t from_page, Bytes& to, std::int64_t to_page) const {
    const std::int64_t size = view.dtype.bytes();
    for (std::int64_t element = 0; element < view.elements() / kPages; ++element) {
      std::int64_t offset = 0;
      std::int64_t rest = element;
      for (int dim = view.dims - 1; dim > 0; rest /= view.shape[dim--])
        offset += rest % view.shape[dim] * view.strides[dim];
      std::copy_n(&from[((from_page * view.strides[0]) + offset) * size], size,
                  &to[((to_page * view.strides[0]) + offset) * size]);
    }
  }
};

/// A store over two layers, the first of two tensors. On a GPU, staging is so small that
/// it is used over and over.
struct Rig {
  std::mt19937 random;
  std::array<Paged, 3> tensors{Paged(random), Paged(random), Paged(random)};
  TestHardware hardware;
  const stand_in::Gpu* gpu = hardware.gpu();
  Pages pages{{hardware.on_device(tensors[0].view), hardware.on_device(tensors[1].view)},
              {hardware.on_device(tensors[2].view)}};
  KVStoreOptions options;
  std::shared_ptr<RemoteQueue> remote;
  std::unique_ptr<Store> store;

  Rig(bool on_gpu, unsigned seed, std::int64_t chunks, Seconds timeout = 60s)
      : random(seed),
        hardware(on_gpu, seed % 2 == 0 ? 1 : 60'000),
        options{.model = "m",
                .page_tokens = kPageTokens,
                .chunk_tokens = kChunkTokens,
                .capacity = chunks * Layout("test", pages, kChunkPages, true).largest_chunk,
                .timeout = timeout,
                .seal = seed % 3 != 0} {
    reopen();
  }

  /// Replaces the store by one with the present `options`.
  void reopen() {
    store.reset();
    store = std::make_unique<Store>(pages, options, hardware.get(), remote);
  }

  Ids shuffled_pages() {
    Ids ids = run_of(0, kPages);
    std::ranges::shuffle(ids, random);
    return ids;
  }

  [[nodiscard]] std::array<Bytes, 3> image() const {
    return {tensors[0].memory, tensors[1].memory, tensors[2].memory};
  }

  void scramble() {
    for (auto& tensor : tensors) tensor.scramble(random);
  }

  [[nodiscard]] std::int64_t found(const Ids& tokens) const {
    return store->lookup(tokens, {}).tokens();
  }

  /// What the memory should hold once pages `begin` to `end` of a save are loaded into `to`.
  [[nodiscard]] std::array<Bytes, 3> after_load(const std::array<Bytes, 3>& saved, const Ids& from,
                                                const Ids& to, std::int64_t begin,
                                                std::int64_t end) const {
    auto expected = image();
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      for (auto i = begin; i < end; ++i)
        tensors[t].copy_page(saved[t], from[i], expected[t], to[i]);
    }
    return expected;
  }
};

}  // namespace tokenferry::kv::rig
