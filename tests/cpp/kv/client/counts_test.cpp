#include <iostream>

#include "kv/real_kv.hpp"
#include "support/expect.hpp"

// The counts of a restore that `make cuda-check` prints.
namespace tokenferry::kv {
namespace {

void report_count(const char* what, std::int64_t value, std::int64_t target) {
  std::cout << "count: " << what << ": " << value << " (at most " << target << ")\n";
  EXPECT_LE(value, target) << what;
}

TEST(GpuCounts, LaunchesBetweenAPiecesArrivalAndItsPages) {
  // One piece, with two tensors, in which one segment of the second record is damaged.
  RealKv kv({.layers = 1, .chunks = 3, .staging_bytes = 1 << 20},
            {.model = "m", .capacity = 1 << 20});
  *kv.hardware.pool().at(kv.store->stats().stored_bytes * 5 / 12) ^= std::byte{1};
  testing::expect_error<IntegrityError>("1 chunks", [&] { kv.load().wait(); });
  for (const std::int64_t segment : {1, 4})
    std::fill_n(&kv.saved[segment * RealKv::kSampleValues], RealKv::kSampleValues, 0);
  EXPECT_TRUE(kv.values == kv.saved);
  report_count("dependent launches between a piece's arrival and its pages",
               std::ssize(kv.close().launches), 1);
}

TEST(GpuCounts, WarpInstructionsToOpen32KiBOfRealKv) {
  // All that the launch executes counts, with two segments for each of its blocks.
  RealKv kv({.layers = 1, .chunks = 16});
  const KVStoreStats stats = kv.store->stats();
  ASSERT_GT(stats.raw_bytes, stats.stored_bytes * 14 / 10);
  kv.load().wait();
  EXPECT_TRUE(kv.values == kv.saved);
  std::int64_t instructions = 0;
  for (const auto& launch : kv.close().launches) instructions += launch.warp_instructions;
  report_count("warp instructions to open 32 KiB of real KV",
               divide_up(instructions, stats.raw_bytes / record::kSegmentBytes), 24'000);
}

}  // namespace
}  // namespace tokenferry::kv
