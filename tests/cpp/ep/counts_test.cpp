// What a round trip costs on a GPU, as far as it can be counted. `make cuda-check` shows the lines.
#include <iostream>

#include "ep/padded.hpp"

namespace tokenferry::ep {
namespace {

using testing::run_ranks;
using testing::ThreadRank;

constexpr int kRanks = 4;
constexpr int kTokens = 128;

void report(const std::string& what, std::int64_t value, std::int64_t target) {
  std::cout << "count: " << what << ": " << value << " (at most " << target << ")\n";
  EXPECT_LE(value, target) << what;
}

/// Rank 0's counts for the last of a few round trips.
stand_in::Counts count(const ExpertGroupOptions& options, const Tuning& tuning,
                       const std::function<void(Rig&, Tokens&)>& round_trip) {
  stand_in::Counts counts;
  run_ranks(kRanks, [&](ThreadRank& self) {
    Rig rig(Path::gpu_peers, options, self, tuning);
    std::mt19937 random(self.rank());
    Tokens tokens(options, kTokens, random);
    rig.gpu().run_on_demand(true);
    for (int round = 0; round < (options.static_shapes ? 2 : 3); ++round) {
      std::ignore = rig.gpu().take_counts();
      round_trip(rig, tokens);
      rig.synchronize();
      self.meet();
    }
    if (self.rank() == 0) counts = rig.gpu().take_counts();
    self.meet();
    rig->check();
  });
  return counts;
}

ExpertGroupOptions decode_step(bool fixed) {
  return {
      .num_experts = 256, .hidden = 128, .top_k = 8, .max_tokens = kTokens, .static_shapes = fixed};
}

TEST(GpuCounts, AStaticRoundTrip) {
  const auto counts = count(decode_step(true), {},
                            [](Rig& rig, Tokens& tokens) { rig.combine(tokens.dispatch(rig)); });
  report("kernels in a static round trip of 128 tokens", std::ssize(counts.launches), 5);
  EXPECT_EQ(counts.host_waits + counts.allocations + counts.copies, 0);
}

TEST(GpuCounts, ALowLatencyRoundTrip) {
  const auto counts = count(PaddedCalls::options(16, 512, 8, kTokens),
                            {.expert_rows = kRanks * kTokens}, [](Rig& rig, Tokens& tokens) {
                              PaddedCalls calls(rig, tokens, PaddedCalls::Format::fp8_packed_scales,
                                                kRanks * kTokens);
                              rig->finish(calls.combine(rig->finish(calls.dispatch(), {})), {});
                              rig.synchronize();
                            });
  report("native kernels in a low-latency round trip with FP8", std::ssize(counts.launches), 5);
  EXPECT_EQ(counts.host_waits + counts.allocations + counts.copies, 0);
}

TEST(GpuCounts, AnEagerRoundTrip) {
  const auto counts = count(decode_step(false), {},
                            [](Rig& rig, Tokens& tokens) { rig.combine(tokens.dispatch(rig)); });
  report("host waits in an eager round trip", counts.host_waits, 1);
  report("kernels in an eager round trip", std::ssize(counts.launches), 7);
  EXPECT_EQ(counts.allocations, 0);
}

/// Rank 0's reads of host memory before it has waited 1 ms, while rank 1 is far later than that.
std::int64_t early_reads(Path path) {
  std::int64_t reads = 0;
  run_ranks(2, [&](ThreadRank& self) {
    const auto options = PaddedCalls::options(2, 8, 1, 4);
    Rig rig(path, options, self, {.expert_rows = 8});
    std::mt19937 random(self.rank());
    Tokens tokens(options, 4, random);
    PaddedCalls calls(rig, tokens, PaddedCalls::Format::plain, 8);
    const auto late_call = [&](const auto& start) {
      if (self.rank() == 1) {
        self.meet();
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
      }
      const auto call = start();
      if (self.rank() == 0) {
        rig.synchronize();  // It would never end if the start left a kernel waiting for the peer.
        self.meet();
      }
      Outcome outcome = rig->finish(call, {});
      rig.synchronize();
      return outcome;
    };
    const Outcome batch = late_call([&] { return calls.dispatch(); });
    late_call([&] { return calls.combine(batch); });
    rig->check();
    if (self.rank() == 0) reads = rig.gpu().take_counts().early_host_reads;
  });
  return reads;
}

TEST(GpuCounts, AWaitForALatePeer) {
  report("reads of host memory in the first 1 ms of a wait between mapped peers",
         early_reads(Path::gpu_peers), 0);
  EXPECT_GT(early_reads(Path::gpu_through_host), 0);
}

}  // namespace
}  // namespace tokenferry::ep
