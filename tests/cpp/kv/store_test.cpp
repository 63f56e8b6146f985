#include <algorithm>
#include <numeric>
#include <random>

#include "kv/hardware.hpp"
#include "support/expect.hpp"

namespace tokenferry::kv {
namespace {

using namespace std::chrono_literals;
using testing::expect_error;
using testing::ModelGpu;
using Bytes = std::vector<std::byte>;
using Ids = std::vector<std::int32_t>;

constexpr int kPages = 48;
constexpr std::ptrdiff_t kPageTokens = 2;
constexpr std::ptrdiff_t kChunkPages = 3;
constexpr std::ptrdiff_t kChunkTokens = kPageTokens * kChunkPages;

Ids run_of(std::int32_t first, std::size_t count) {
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

/// A store over two layers, the first of two tensors. On the model GPU, pieces are so small
/// that the ring wraps.
struct Rig {
  std::mt19937 random;
  std::array<Paged, 3> tensors{Paged(random), Paged(random), Paged(random)};
  TestHardware hardware;
  ModelGpu* gpu = hardware.gpu();
  std::unique_ptr<Store> store;

  Rig(bool staged, unsigned seed, std::int64_t chunks, Seconds timeout = 60s)
      : random(seed), hardware(staged, seed % 2 == 0 ? 1 : 20'000) {
    const Pages pages{{tensors[0].view, tensors[1].view}, {tensors[2].view}};
    store = std::make_unique<Store>(
        pages,
        KVStoreOptions{.model = "m",
                       .page_tokens = kPageTokens,
                       .chunk_tokens = kChunkTokens,
                       .capacity = chunks * Layout("test", pages, kChunkPages, true).largest_chunk,
                       .timeout = timeout,
                       .seal = seed % 3 != 0},
        hardware.get());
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

class EachMover : public ::testing::TestWithParam<bool> {};

TEST_P(EachMover, RestoresAnyRangeOfAnyLayoutAndTouchesNothingElse) {
  for (unsigned seed = 0; seed < 24; ++seed) {
    Rig rig(GetParam(), seed, 22);
    for (int round = 0; round < 4; ++round) {  // Later rounds evict, and so get scattered room.
      const auto chunks = static_cast<std::int64_t>(1 + (rig.random() % 16));
      const Ids tokens = run_of(1000 * round, (chunks * kChunkTokens) + 1);
      const Ids from = rig.shuffled_pages();
      const Ids to = rig.shuffled_pages();
      const auto saved = rig.image();
      rig.store->save(std::span(tokens).first(tokens.size() / 2), from, {}, {});
      rig.store->save(tokens, from, {}, {}).wait();
      rig.scramble();

      const Hit hit = rig.store->lookup(tokens, {});
      ASSERT_EQ(hit.tokens(), chunks * kChunkTokens);
      std::uniform_int_distribution<std::int64_t> bound(0, chunks * kChunkPages);
      const auto [begin, end] = std::minmax({bound(rig.random), bound(rig.random)});
      const auto expected = rig.after_load(saved, from, to, begin, end);
      rig.store->load(hit, to, {begin * kPageTokens, end * kPageTokens}).wait();
      ASSERT_TRUE(rig.image() == expected) << "seed " << seed << ", round " << round;
    }
  }
}

TEST_P(EachMover, KeepsThePrefixThatFitsOfASaveLargerThanThePool) {
  for (unsigned seed = 0; seed < 8; ++seed) {
    Rig rig(GetParam(), seed, 7);
    const Ids tokens = run_of(0, 16 * kChunkTokens);
    const Ids ids = rig.shuffled_pages();
    const auto saved = rig.image();
    rig.store->save(tokens, ids, {}, {}).wait();
    const auto chunks = rig.found(tokens) / kChunkTokens;
    EXPECT_GE(chunks, 6);
    EXPECT_EQ(rig.store->stats().skipped_chunks, 16 - chunks);
    rig.scramble();
    const auto expected = rig.after_load(saved, ids, ids, 0, chunks * kChunkPages);
    rig.store->load(rig.store->lookup(tokens, {}), ids, {}).wait();
    ASSERT_TRUE(rig.image() == expected) << seed;
  }
}

TEST_P(EachMover, ThreadsSaveLoadCancelAndEvictAtOnce) {
  Rig rig(GetParam(), 5, 6);
  std::atomic<int> checked = 0;
  const Paged& last = rig.tensors[2];
  const Bytes original = last.memory;
  // A thread keeps 6 pages to save from and 6 to load into, and never writes the former.
  const auto work = [&](int thread) {
    const Ids from = run_of(12 * thread, 6);
    const Ids to = run_of((12 * thread) + 6, 6);
    for (int round = 0; round < 60; ++round) {
      const Ids tokens = run_of((1000 * thread) + (round % 3), 2 * kChunkTokens);
      const Transfer save = rig.store->save(tokens, from, {}, {});
      round % 4 == 0 ? save.cancel() : save.wait();
      Hit hit = rig.store->lookup(tokens, {});
      const bool whole = hit.tokens() == 2 * kChunkTokens;
      const Transfer load = rig.store->load(hit, to, {});
      hit.release();
      round % 5 == 0 ? load.cancel() : load.wait();
      if (round % 5 == 0 || !whole) continue;
      Bytes got = original;
      for (int i = 0; i < 6; ++i) last.copy_page(last.memory, to[i], got, from[i]);
      ASSERT_TRUE(got == original);
      ++checked;
    }
  };
  {
    const std::array threads{std::jthread(work, 0), std::jthread(work, 1), std::jthread(work, 2),
                             std::jthread(work, 3)};
  }
  EXPECT_GT(checked, 0);
  EXPECT_GT(rig.store->stats().evicted_chunks, 0);
  EXPECT_EQ(rig.store->stats().leased_chunks, 0);
}

INSTANTIATE_TEST_SUITE_P(Movers, EachMover, ::testing::Bool(), mover_name);

TEST(StagedStore, TransfersRunBehindTheCallersStream) {
  Rig rig(true, 2, 16);
  const Ids tokens = run_of(0, 16 * kChunkTokens);
  const Ids ids = rig.shuffled_pages();
  const Stream stream{rig.gpu->make_stream().get()};
  std::array<Bytes, 3> computed;
  rig.gpu->enqueue(stream, [&] {
    rig.scramble();
    computed = rig.image();
  });
  rig.store->save(tokens, ids, {}, stream).wait();

  rig.gpu->enqueue(stream, [&] { rig.scramble(); });  // The pages' last owner.
  const Transfer load = rig.store->load(rig.store->lookup(tokens, {}), ids, {.stream = stream});
  load.wait();
  rig.gpu->synchronize(stream);
  EXPECT_TRUE(rig.image() == rig.after_load(computed, ids, ids, 0, kPages));
}

TEST(StagedStore, AStreamWaitsForOneLayerWhileTheHostGoesOn) {
  Rig rig(true, 2, 2);
  const Ids tokens = run_of(0, 2 * kChunkTokens);
  const Ids ids = rig.shuffled_pages();
  const auto saved = rig.image();
  rig.store->save(tokens, ids, {}, {}).wait();
  rig.scramble();
  const auto before = rig.image();
  const auto after = rig.after_load(saved, ids, ids, 0, 2 * kChunkPages);

  rig.gpu->stall(true);
  const Transfer load = rig.store->load(rig.store->lookup(tokens, {}), ids, {});
  const Stream stream{rig.gpu->make_stream().get()};
  load.wait_layer(0, stream);
  EXPECT_TRUE(rig.image() == before);
  rig.gpu->synchronize(stream);
  EXPECT_TRUE((rig.image() == std::array{after[0], after[1], before[2]}));
  EXPECT_FALSE(load.done());
  EXPECT_EQ(rig.store->stats().leased_chunks, 2);  // The hit is gone, but the load holds them.
  rig.gpu->stall(false);
  load.wait();
  EXPECT_TRUE(rig.image() == after);
}

TEST(StagedStore, ALoadDoesNotWaitForASaveAndAQueuedSaveCancelsAtOnce) {
  Rig rig(true, 2, 8);
  const Ids ids = run_of(0, kPages);
  const Ids first = run_of(0, kChunkTokens);
  const Ids running = run_of(100, kChunkTokens);
  const Ids queued = run_of(200, kChunkTokens);
  rig.store->save(first, ids, {}, {}).wait();

  rig.gpu->stall(true);
  const Transfer save = rig.store->save(running, ids, {}, {});
  rig.store->save(queued, ids, {}, {}).cancel();
  rig.store->load(rig.store->lookup(first, {}), run_of(10, 3), {}).wait_layer(1);
  EXPECT_FALSE(save.done());
  EXPECT_EQ(rig.found(running), 0);
  rig.gpu->stall(false);
  rig.store->flush();
  EXPECT_EQ(rig.found(running), kChunkTokens);
  EXPECT_EQ(rig.found(queued), 0);
}

TEST(StagedStore, ASaveCancelledPartwayStoresNothingAndFreesItsRoom) {
  Rig rig(true, 2, 16);
  const Ids tokens = run_of(0, 16 * kChunkTokens);
  const Ids ids = run_of(0, kPages);
  rig.gpu->stall(true);
  const Transfer save = rig.store->save(tokens, ids, {}, {});
  std::this_thread::sleep_for(100ms);  // It now waits for the sizes of its first piece.
  const std::jthread resume([&] {
    std::this_thread::sleep_for(500ms);
    rig.gpu->stall(false);
  });
  save.cancel();
  EXPECT_EQ(rig.found(tokens), 0);
  expect_error<InvalidArgument>("cancelled before layer 1", [&] { save.wait_layer(1); });
  rig.store->save(tokens, ids, {}, {}).wait();
  EXPECT_EQ(rig.found(tokens), std::ssize(tokens));
}

TEST(StagedStore, AFailedTransferIsReportedAndTheStoreGoesOn) {
  Rig rig(true, 2, 4);
  const Ids tokens = run_of(0, 4 * kChunkTokens);
  const Ids ids = run_of(0, kPages);
  rig.gpu->fail_copy(4);
  const Transfer save = rig.store->save(tokens, ids, {}, {});
  expect_error<Error>("the copy failed", [&] { save.wait(); });
  expect_error<Error>("the copy failed", [&] { rig.store->flush(); });
  EXPECT_EQ(rig.found(tokens), 0);

  const auto saved = rig.image();
  rig.store->save(tokens, ids, {}, {}).wait();
  rig.scramble();
  const auto expected = rig.after_load(saved, ids, ids, 0, 4 * kChunkPages);
  rig.gpu->fail_copy(3);
  expect_error<Error>("the copy failed", [&] {
    rig.store->load(rig.store->lookup(tokens, {}), ids, {}).wait_layer(1);
  });
  rig.store->load(rig.store->lookup(tokens, {}), ids, {}).wait();
  EXPECT_TRUE(rig.image() == expected);
}

TEST(StagedStore, ADeviceThatHangsEndsTheWait) {
  Rig rig(true, 2, 1, 100ms);
  rig.gpu->stall(true);
  const Transfer save = rig.store->save(run_of(0, kChunkTokens), run_of(0, 3), {}, {});
  expect_error<Error>(" in 0.1 s", [&] { save.wait(); });
  expect_error<Error>(" in 0.1 s", [&] { save.cancel(); });
  EXPECT_FALSE(save.done());
}

TEST(Layout, MergesDimensionsIntoTheLongestRuns) {
  std::byte memory{};
  auto heads_first = TensorView::contiguous(&memory, kBFloat16, {4, 8, 16, 1, 64});
  heads_first.strides = {1024, 4096, 64, 7, 1};
  const PageView view = Layout("test", {{heads_first}}, 1, true).layers[0].parts[0];
  EXPECT_EQ(view.run_bytes, 2048);
  EXPECT_EQ(view.dims, 1);
  EXPECT_EQ(view.run_offset(3), 3 * 8192);
}

}  // namespace
}  // namespace tokenferry::kv
