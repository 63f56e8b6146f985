#include <algorithm>
#include <random>

#include "kv/rig.hpp"
#include "support/expect.hpp"

namespace tokenferry::kv::rig {
namespace {

using testing::expect_error;

class EachMover : public ::testing::TestWithParam<bool> {};

TEST_P(EachMover, RestoresAnyRangeOfAnyLayoutAndTouchesNothingElse) {
  for (unsigned seed = 0; seed < (GetParam() ? 16U : 24U); ++seed) {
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
    for (int round = 0; round < (GetParam() ? 20 : 60); ++round) {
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

TEST(GpuStore, TransfersRunBehindTheCallersStream) {
  Rig rig(true, 2, 16);
  const Ids tokens = run_of(0, 16 * kChunkTokens);
  const Ids ids = rig.shuffled_pages();
  const Stream stream = rig.gpu->new_stream();
  auto computed = rig.image();
  rig.gpu->enqueue(stream, [&] {
    rig.scramble();
    for (int i = 0; i < 3; ++i) std::ranges::copy(rig.tensors[i].memory, computed[i].begin());
  });
  rig.store->save(tokens, ids, {}, stream).wait();

  rig.gpu->enqueue(stream, [&] { rig.scramble(); });  // The pages' last owner.
  const Transfer load = rig.store->load(rig.store->lookup(tokens, {}), ids, {.stream = stream});
  load.wait();
  rig.gpu->synchronize(stream);
  EXPECT_TRUE(rig.image() == rig.after_load(computed, ids, ids, 0, kPages));
}

TEST(GpuStore, AStreamWaitsForOneLayerWhileTheHostGoesOn) {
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
  const Stream stream = rig.gpu->new_stream();
  load.wait_layer(0, stream);
  EXPECT_TRUE(rig.image() == before);
  rig.gpu->synchronize(stream);
  EXPECT_TRUE(rig.tensors[0].memory == after[0] && rig.tensors[1].memory == after[1]);
  EXPECT_FALSE(load.done());
  EXPECT_EQ(rig.store->stats().leased_chunks, 2);  // The hit is gone, but the load holds them.
  rig.gpu->stall(false);
  load.wait();
  EXPECT_TRUE(rig.image() == after);
}

TEST(GpuStore, ALoadDoesNotWaitForASaveAndAQueuedSaveCancelsAtOnce) {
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

TEST(GpuStore, ASaveCancelledPartwayStoresNothingAndFreesItsRoom) {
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

TEST(GpuStore, AFailedTransferIsReportedAndTheStoreGoesOn) {
  Rig rig(true, 2, 4);
  const Ids tokens = run_of(0, 4 * kChunkTokens);
  const Ids ids = run_of(0, kPages);
  rig.gpu->fail_copy(4);
  const Transfer save = rig.store->save(tokens, ids, {}, {});
  expect_error<Error>("cudaMemcpy", [&] { save.wait(); });
  expect_error<Error>("cudaMemcpy", [&] { rig.store->flush(); });
  EXPECT_EQ(rig.found(tokens), 0);

  const auto saved = rig.image();
  rig.store->save(tokens, ids, {}, {}).wait();
  rig.scramble();
  const auto expected = rig.after_load(saved, ids, ids, 0, 4 * kChunkPages);
  rig.gpu->fail_copy(3);
  expect_error<Error>(
      "cudaMemcpy", [&] { rig.store->load(rig.store->lookup(tokens, {}), ids, {}).wait_layer(1); });
  rig.store->load(rig.store->lookup(tokens, {}), ids, {}).wait();
  EXPECT_TRUE(rig.image() == expected);
}

TEST(GpuStore, ADeviceThatHangsEndsTheWait) {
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
}  // namespace tokenferry::kv::rig
