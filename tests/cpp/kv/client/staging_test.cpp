#include <atomic>

#include "kv/real_kv.hpp"
#include "support/folder.hpp"

// How transfers share a GPU: its memory, and its SMs.
namespace tokenferry::kv {
namespace {

TEST(GpuStaging, AStoreTakes128MiBAtMostAndNothingInMidCall) {
  const testing::Folder folder;
  KVStoreOptions options{
      .model = "m", .capacity = 100 << 20, .key_file = TF_TEST_DATA "/keys-v1.txt"};
  options.disk = folder.path();
  options.short_loads_pass = true;  // So that it has every kind of mover.
  RealKv kv({.layers = 2, .chunks = 1}, options);
  EXPECT_GT(kv.made.most_memory, 100 << 20);
  EXPECT_LE(kv.made.most_memory, 128 << 20);
  EXPECT_EQ(kv.store->stats().staging_bytes, kv.made.most_memory);
  kv.load().wait();
  EXPECT_TRUE(kv.values == kv.saved);
  for (const auto& counts : {kv.saving, kv.gpu.take_counts()}) {
    EXPECT_GT(counts.copies, 0);
    EXPECT_EQ(counts.allocations, 0);
    EXPECT_EQ(counts.pageable_copies, 0);
  }
}

TEST(GpuStaging, TheFirstLaunchThatGetsAnSmOpensAllThatHasArrived) {
  const RealKv kv({.layers = 6, .chunks = 1});
  kv.gpu.occupy(true);
  const Transfer load = kv.load();
  kv.run_what_can(load);
  EXPECT_TRUE(kv.untouched());
  kv.gpu.occupy(false);
  load.wait();
  EXPECT_TRUE(kv.values == kv.saved);
  const auto launches = kv.close().launches;
  ASSERT_EQ(launches.size(), 6);
  for (std::size_t i = 1; i < launches.size(); ++i)
    EXPECT_LT(20 * launches[i].warp_instructions, launches[0].warp_instructions) << i;
}

TEST(GpuStaging, LaunchesDoNotPileUpBehindABusyGpu) {
  // The ring takes 32 pieces, and the host queues 16 more.
  const RealKv kv({.layers = 44, .chunks = 1, .page_values = 8});
  kv.gpu.occupy(true);
  const Transfer load = kv.load();
  kv.run_what_can(load);
  kv.gpu.occupy(false);
  load.wait();
  EXPECT_TRUE(kv.values == kv.saved);
  EXPECT_LT(kv.close().launches.size(), 28);
}

TEST(GpuStaging, ASmallRingKeepsTurningBehindABacklog) {
  // Only what the host waits for runs, so launches that have nothing to do are left over.
  RealKv kv({.layers = 20, .chunks = 5, .page_values = 8, .staging_bytes = 9000});
  kv.gpu.run_on_demand(true);
  for (int round = 0; round < 3; ++round) {
    kv.clear();
    const Transfer load = kv.load();
    const Stream stream = kv.gpu.new_stream();
    const std::int64_t layers = (7 * round) + 1;
    load.wait_layer(layers - 1, stream);
    kv.gpu.synchronize(stream);
    const auto count = std::ssize(kv.values) / 20 * layers;
    EXPECT_TRUE(std::equal(kv.saved.begin(), kv.saved.begin() + count, kv.values.begin()));
    round == 1 ? load.cancel() : load.wait();
    EXPECT_TRUE(round == 1 || kv.values == kv.saved);
  }
}

TEST(GpuStaging, ALaunchLeftFromAnEarlierLoadTouchesNoPageBeforeItsTime) {
  RealKv kv({.layers = 12, .chunks = 1, .page_values = 8});
  kv.gpu.run_on_demand(true);
  kv.gpu.occupy(true);
  const Transfer first = kv.load();
  kv.run_what_can(first);
  kv.gpu.occupy(false);
  first.wait();
  kv.gpu.occupy(true);
  ASSERT_LT(kv.gpu.take_counts().launches.size(), 11);
  kv.clear();

  // The pages' last owner is held up.
  const auto backend = device::open_backend(kv.gpu.device());
  const device::Memory memory = backend->allocate_pinned(sizeof(std::uint32_t));
  auto* flag = std::construct_at(reinterpret_cast<std::uint32_t*>(memory.get()));
  const Stream stream = kv.gpu.new_stream();
  backend->await(flag, 1, stream);
  const Transfer second = kv.load(stream);
  kv.run_what_can(second);
  kv.gpu.occupy(false);
  kv.run_what_can(second);
  EXPECT_FALSE(kv.gpu.take_counts().launches.empty());
  EXPECT_TRUE(kv.untouched());
  std::atomic_ref(*flag).store(1);
  second.wait();
  EXPECT_TRUE(kv.values == kv.saved);
}

}  // namespace
}  // namespace tokenferry::kv
