#include "core/thread_pool.hpp"

#include <gtest/gtest.h>

#include <algorithm>

namespace tokenferry {
namespace {

TEST(ThreadPool, CoversEachItemOnce) {
  ThreadPool pool(4);
  for (int count = 0; count < 300; ++count) {
    std::vector<int> visits(count);
    pool.for_ranges(count, 100'000, [&](auto begin, auto end) {
      for (auto i = begin; i < end; ++i) ++visits[i];
    });
    ASSERT_EQ(std::ranges::count(visits, 1), count);
  }
}

TEST(ThreadPool, RunsRangesAtTheSameTime) {
  ThreadPool pool(2);
  std::atomic<int> arrived = 0;
  std::atomic<int> met = 0;
  pool.for_ranges(2, std::int64_t{1} << 30, [&](auto, auto) {
    ++arrived;
    for (int i = 0; i < 10'000 && arrived < 2; ++i)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (arrived == 2) ++met;
  });
  EXPECT_EQ(met, 2);
}

}  // namespace
}  // namespace tokenferry
