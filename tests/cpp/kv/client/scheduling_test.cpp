#include <thread>
#include <tuple>

#include "kv/rig.hpp"
#include "support/expect.hpp"
#include "support/folder.hpp"

namespace tokenferry::kv::rig {
namespace {

/// Replaces the store by one whose slices have four chunks, however small those are.
void reopen_with_small_slices(Rig& rig) {
  Hardware hardware = rig.hardware.get();
  hardware.slice_bytes = 0;
  rig.store.reset();
  rig.store = std::make_unique<Store>(rig.pages, rig.options, hardware);
}

class EachSlicedMover : public ::testing::TestWithParam<bool> {};

TEST_P(EachSlicedMover, ALimitedTenantRestoresAnyRangeFromThePoolAndTheDisk) {
  for (unsigned seed = 0; seed < 6; ++seed) {
    const testing::Folder folder;
    Rig rig(GetParam(), seed, std::array{20, 6, 1}[seed / 2]);
    rig.options.key_file = TF_TEST_DATA "/keys-v1.txt";
    rig.options.disk = folder.path();
    rig.options.quotas["default"].rate = std::int64_t{1} << 50;
    rig.options.short_loads_pass = seed % 2 == 0;
    reopen_with_small_slices(rig);
    const Ids tokens = run_of(0, 16 * kChunkTokens);
    const Ids from = rig.shuffled_pages();
    const auto saved = rig.image();
    rig.store->save(tokens, from, {}, {}).wait();
    ASSERT_EQ(rig.found(tokens), std::ssize(tokens)) << seed;
    reopen_with_small_slices(rig);
    for (const std::int64_t begin : {7, 0}) {
      rig.scramble();
      const Ids to = rig.shuffled_pages();
      const auto expected = rig.after_load(saved, from, to, begin, kPages - 1);
      const LoadOptions range{begin * kPageTokens, (kPages - 1) * kPageTokens};
      rig.store->load(rig.store->lookup(tokens, {}), to, range).wait();
      ASSERT_TRUE(rig.image() == expected) << "seed " << seed << ", from page " << begin;
    }
  }
}

TEST_P(EachSlicedMover, TenantsAndShortLoadsShareTheMoversAndTheSpareParts) {
  const testing::Folder folder;
  Rig rig(GetParam(), 3, 3);
  rig.options.disk = folder.path();
  rig.options.quotas["0"].rate = rig.options.quotas["1"].rate = std::int64_t{1} << 50;
  rig.options.short_loads_pass = true;
  reopen_with_small_slices(rig);
  const Paged& last = rig.tensors[2];
  const Bytes original = last.memory;
  // All save from the first 15 pages. Thread t loads `chunks` into pages of its own.
  const auto work = [&](int thread, int first_page, int chunks) {
    const KeyScope scope{std::to_string(thread)};
    const Ids to = run_of(first_page, chunks * kChunkPages);
    for (int round = 0; round < 8; ++round) {
      const Ids tokens = run_of(1000 * (round % 3), chunks * kChunkTokens);
      rig.store->save(tokens, run_of(0, 15), scope, {}).wait();
      ASSERT_TRUE(round % 4 != 0 || rig.store->flush());
      rig.store->load(rig.store->lookup(tokens, scope), to, {}).wait();
      Bytes got = original;
      for (int i = 0; i < std::ssize(to); ++i) last.copy_page(last.memory, to[i], got, i);
      ASSERT_TRUE(got == original);
    }
  };
  {
    const std::array threads{std::jthread(work, 0, 15, 4), std::jthread(work, 1, 27, 1),
                             std::jthread(work, 2, 30, 5), std::jthread(work, 3, 45, 1)};
  }
  EXPECT_GT(rig.store->stats().disk.value_or(TierStats{}).loaded_chunks, 0);
}

INSTANTIATE_TEST_SUITE_P(Movers, EachSlicedMover, ::testing::Bool(), mover_name);

TEST(GpuScheduling, AShortLoadReachesItsPagesWhileALongOneAheadOfItCannotEnd) {
  Rig rig(true, 2, 16);
  rig.options.short_loads_pass = true;
  reopen_with_small_slices(rig);
  const Ids tokens = run_of(0, 15 * kChunkTokens);
  const Ids ids = run_of(0, kPages);
  const auto saved = rig.image();
  rig.store->save(tokens, ids, {}, {}).wait();
  rig.scramble();
  const Hit hit = rig.store->lookup(tokens, {});
  const Ids spare = run_of(45, 3);

  rig.gpu->stall(true);
  const Transfer longer = rig.store->load(hit, ids, {});
  const Transfer shorter = rig.store->load(hit, spare, {.stop = kChunkTokens});
  const Stream stream = rig.gpu->new_stream();
  shorter.wait_layer(1, stream);
  rig.gpu->synchronize(stream);
  EXPECT_TRUE(rig.image() == rig.after_load(saved, ids, spare, 0, 3));
  EXPECT_FALSE(longer.done());
  rig.gpu->stall(false);
  longer.wait();
}

TEST(GpuCapture, ASaveALoadAndAStreamWaitAreRefusedAndLeaveTheCaptureWhole) {
  Rig rig(true, 2, 4);
  const Ids tokens = run_of(0, kChunkTokens);
  const Ids other = run_of(100, kChunkTokens);
  const Ids ids = run_of(0, 3);
  rig.store->save(tokens, ids, {}, {}).wait();
  const Hit hit = rig.store->lookup(tokens, {});
  const Transfer earlier = rig.store->load(hit, ids, {});
  earlier.wait();
  const auto before = rig.image();
  std::ignore = rig.gpu->take_counts();

  const Stream stream = rig.gpu->new_stream();
  const auto refused = [](const std::string& operation, const std::function<void()>& call) {
    testing::expect_error<InvalidArgument>(operation + ": the stream must not be capturing", call);
  };
  const auto graph = rig.gpu->capture(stream, [&] {
    refused("save", [&] { rig.store->save(other, ids, {}, stream); });
    refused("load", [&] { rig.store->load(hit, run_of(3, 3), {.stream = stream}); });
    refused("wait_layer", [&] { earlier.wait_layer(0, stream); });
  });
  rig.gpu->replay(graph, stream);
  rig.gpu->synchronize(stream);
  rig.store->rebind(rig.pages);
  EXPECT_EQ(rig.gpu->take_counts().copies, 0);
  EXPECT_EQ(rig.found(other), 0);
  EXPECT_TRUE(rig.image() == before);
}

TEST(GpuCapture, TransfersOfAnotherThreadDoNotSpoilIt) {
  const testing::Folder folder;
  Rig rig(true, 3, 3);
  rig.options.disk = folder.path();
  rig.reopen();
  const Ids tokens = run_of(0, 8 * kChunkTokens);
  const Ids from = run_of(0, 24);
  const Ids to = run_of(24, 24);
  const auto expected = rig.after_load(rig.image(), from, to, 0, 24);
  const Stream beside = rig.gpu->new_stream();
  const auto transfer = [&] {
    rig.store->save(tokens, from, {}, beside).wait();
    const Transfer load = rig.store->load(rig.store->lookup(tokens, {}), to, {.stream = beside});
    load.wait_layer(0, beside);
    load.wait();
    EXPECT_TRUE(load.done() && rig.store->flush());
  };
  EXPECT_NO_THROW(rig.gpu->capture(rig.gpu->new_stream(), [&] { std::jthread{transfer}.join(); }));
  EXPECT_TRUE(rig.image() == expected);
}

}  // namespace
}  // namespace tokenferry::kv::rig
