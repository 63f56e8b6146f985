#include <cmath>

#include "ep/rig.hpp"
#include "support/expect.hpp"
#include "support/peer_routing.hpp"

namespace tokenferry::ep {
namespace {

using namespace std::chrono_literals;
using testing::expect_error;
using testing::run_ranks;
using testing::ThreadRank;

ExpertGroupOptions small() {
  return {.num_experts = 4, .hidden = 8, .top_k = 2, .max_tokens = 400};
}

/// Every token goes to expert 3 alone with weight 1, so it must come back as it went.
void expect_usable(Rig& rig) {
  std::mt19937 random(9);
  Tokens tokens(small(), 3, random);
  tokens.ids = {3, -1, -1, 3, 3, -1};
  tokens.weights.assign(6, 1.0F);
  const Outcome batch = tokens.dispatch(rig);
  const Tensor y = rig.combine(batch);
  rig->check();
  for (int at = 0; at < 24; ++at)
    EXPECT_EQ(testing::read_element(kBFloat16, y.data, at), tokens.value(at / 8, at % 8));
}

class Faults : public ::testing::TestWithParam<Path> {};

TEST_P(Faults, TheFirstBadIdIsNamedAndNothingIsSent) {
  run_ranks(2, [&](ThreadRank& self) {
    Rig rig(GetParam(), small(), self);
    expect_usable(rig);
    for (const std::int64_t bad :
         {std::int64_t{4}, std::int64_t{-2}, (std::int64_t{1} << 32) + 1}) {
      if (self.rank() == 0) continue;
      std::mt19937 random(1);
      Tokens tokens(small(), 400, random);
      tokens.ids[301] = bad;
      tokens.ids[302] = tokens.ids[799] = 99;
      expect_error<InvalidArgument>(concat("from -1 to 3, got ", bad, " at [150, 1]"),
                                    [&] { tokens.dispatch(rig); });
    }
    expect_usable(rig);
  });
}

TEST_P(Faults, RanksThatCallOutOfOrderAreToldHow) {
  run_ranks(2, [&](ThreadRank& self) {
    Rig rig(GetParam(), small(), self);
    std::mt19937 random(self.rank());
    Tokens tokens(small(), 5, random);
    const std::array batches{tokens.dispatch(rig), tokens.dispatch(rig)};
    const Outcome& own = batches[self.rank()];
    expect_error<InvalidArgument>(
        "rank 0 called combine (batch 1) and rank 1 called combine (batch 2)",
        [&] { rig.combine(own); });
    expect_error<InvalidArgument>("rank 1 called combine (batch 1, weighted=False)",
                                  [&] { rig.combine(batches[0], self.rank() == 0); });
    expect_error<InvalidArgument>("rank 0 called dispatch (batch 3) and rank 1 called combine",
                                  [&] {
                                    if (self.rank() == 0) tokens.dispatch(rig);
                                    rig.combine(own);
                                  });
    expect_usable(rig);
  });
}

INSTANTIATE_TEST_SUITE_P(Paths, Faults, every_path(), path_name);

class GpuFaults : public ::testing::TestWithParam<Path> {};

TEST_P(GpuFaults, ABadIdInADeferredDispatchIsRefusedByAllRanks) {
  run_ranks(2, [&](ThreadRank& self) {
    Rig rig(GetParam(), small(), self);
    std::mt19937 random(1);
    Tokens tokens(small(), 9, random);
    if (self.rank() == 1) tokens.ids[5] = 4;
    const auto call = rig->dispatch(tokens.request(rig), {{}, true});
    expect_error<InvalidArgument>(self.rank() == 1 ? "got 4 at [2, 1]" : "rank 1 passed an id",
                                  [&] { rig->finish(call, {}); });
    expect_usable(rig);
  });
}

TEST_P(GpuFaults, StreamsThatWaitForAStuckDeviceAreReleased) {
  for (const char* copy_bytes : {"0", "99999999"}) {
    const CopyFrom threshold(copy_bytes);
    run_ranks(3, [&](ThreadRank& self) {
      auto options = small();
      options.timeout = self.rank() == 0 ? 1s : 60s;
      Rig rig(GetParam(), options, self);
      std::mt19937 random(self.rank());
      Tokens tokens(options, 40, random);
      const Outcome batch = tokens.dispatch(rig);
      std::vector<Engine::Handle> calls;
      const auto combine = [&] {
        calls.push_back(rig->combine({batch.routing, {batch.planes[0]}}, {{}, true}));
        rig->finish(calls.back(), {});
      };
      for (int i = 0; i < 3; ++i) combine();  // Until no window grows, which needs the device.
      rig->check();
      self.meet();
      rig.gpu().stall(self.rank() == 1);
      combine();
      self.meet();
      if (self.rank() != 1) {
        const auto lost = expect_error<PeerLost>("rank 1", [&] { rig->check(); });
        EXPECT_EQ(lost ? lost->ranks() : std::vector<int>(), std::vector{1});
        rig.synchronize();
      }
      self.meet();
      rig.gpu().stall(false);
      expect_error<PeerLost>("the group has ended", [&] { rig->check(); });
      rig->close();
    });
  }
}

TEST(GpuMemory, ARankThatCannotGrowItsWindowTellsItsPeersAtOnce) {
  run_ranks(2, [&](ThreadRank& self) {
    auto options = small();
    options.hidden = 4096;
    Rig rig(Path::gpu_peers, options, self);
    std::mt19937 random(1);
    Tokens few(options, 2, random);
    Tokens many(options, 400, random);
    rig.combine(few.dispatch(rig));
    rig->check();
    if (self.rank() == 0) rig.gpu().limit_memory(0);
    expect_error<Error>(self.rank() == 0 ? "out of memory" : "rank 0 failed in mid-call",
                        [&] { many.dispatch(rig); });
    rig.synchronize();
    self.meet();  // Rank 0 is still there.
  });
}

TEST_P(GpuFaults, BuffersGrowWhileAnotherThreadCaptures) {
  const stand_in::Gpu gpu;
  gpu.capture(gpu.new_stream(), [&] {
    run_ranks(2, [&](ThreadRank& self) {
      Rig rig(GetParam(), small(), self);
      std::mt19937 random(1);
      for (const int count : {2, 400}) {
        Tokens tokens(small(), count, random);
        rig.combine(tokens.dispatch(rig));
        expect_usable(rig);
      }
    });
  });
}

TEST_P(GpuFaults, OnlyAStaticGroupCanBeCaptured) {
  run_ranks(1, [&](ThreadRank& self) {
    Rig rig(GetParam(), small(), self);
    std::mt19937 random(1);
    Tokens tokens(small(), 3, random);
    const Stream stream = rig.new_stream();
    rig.gpu().capture(stream, [&] {
      expect_error<InvalidArgument>("static=True", [&] { tokens.dispatch(rig, stream); });
    });
    expect_usable(rig);
  });
}

TEST_P(GpuFaults, AGraphReplaysWithNewRoutingUntilARankGoes) {
  run_ranks(3, [&](ThreadRank& self) {
    auto options = small();
    options.static_shapes = true;
    options.max_tokens = 5;
    Rig rig(GetParam(), options, self);
    std::mt19937 random(self.rank());
    Tokens tokens(options, 5, random);
    std::ranges::fill(tokens.weights, 1.0F);
    Outcome batch;
    Tensor y;
    const Stream stream = rig.new_stream();
    const auto graph = rig.gpu().capture(stream, [&] {
      batch = tokens.dispatch(rig, stream);
      y = rig.combine(batch, true, stream);
    });
    const auto replay = [&] {
      rig.gpu().replay(graph, stream);
      rig->check();
    };
    for (int round = 0; round < 6; ++round) {
      for (int slot = 0; slot < 10; ++slot) {
        tokens.ids[slot] = slot % 2 == round % 2 ? static_cast<int>(random() % 4) : -1;
      }
      replay();
      for (int at = 0; at < 40; ++at) {
        ASSERT_EQ(testing::read_element(kBFloat16, y.data, at), tokens.value(at / 8, at % 8));
      }
      if (round == 2) expect_usable(rig);
    }
    self.meet();
    if (self.rank() == 1) return;
    expect_error<PeerLost>("rank 1", replay);
    EXPECT_TRUE(std::isnan(testing::read_element(kBFloat16, y.data, 39)));
  });
}

INSTANTIATE_TEST_SUITE_P(Paths, GpuFaults,
                         ::testing::Values(Path::gpu_peers, Path::gpu_through_host), path_name);

TEST(Headers, AllRanksRefuseABatchThatInt32CannotNumber) {
  struct Counted {
    Header header;
    std::array<std::int32_t, 7> counts;
  };
  const Counted huge{{}, {0, 1 << 30, 0, 1 << 30, 0, 0, 1 << 30}};
  const std::array headers{&huge.header, &huge.header};
  for (const int rank : {0, 1}) {
    expect_error<InvalidArgument>("rank 1 would get 2147483648", [&] {
      check_dispatch_headers({{2, 2}, rank, 1, false}, 1, headers);
    });
  }
}

TEST(Headers, AnotherHostsCountsAndSlotsAreCheckedBeforeUse) {
  using testing::PeerRouting;
  const auto accepts = [](const auto& words) {
    return PeerRouting::accepts(std::as_bytes(std::span(words)));
  };
  const auto sample = PeerRouting::sample();
  ASSERT_TRUE(accepts(sample));
  // A count, a reply count and a destination; then an id, an ordinal and a reply number.
  for (const int word : {1, 7, 10, 14, 15, 16}) {
    for (const int value : {-2, 5, 1 << 30}) {
      auto damaged = sample;
      damaged[word] = value;
      EXPECT_FALSE(accepts(damaged)) << word << " " << value;
    }
  }
  std::mt19937 random(0);
  int accepted = 0;
  for (int round = 0; round < 5000; ++round) {
    auto damaged = sample;
    for (int i = 0; i <= round % 3; ++i) {
      damaged[random() % damaged.size()] = static_cast<int>(random() % 7) - 2;
    }
    accepted += accepts(damaged) ? 1 : 0;
  }
  EXPECT_GT(accepted, 100);  // Enough got as far as the tables.
}

TEST(ExpertGroup, RefusesRowsThatAreNotContiguous) {
  ExpertGroup group(small());
  std::array<std::int64_t, 8> memory{};
  auto x = TensorView::contiguous(memory.data(), kBFloat16, {1, 8});
  const auto ids = TensorView::contiguous(memory.data(), kInt64, {1, 2});
  const auto weights = TensorView::contiguous(memory.data(), kFloat32, {1, 2});
  const Batch batch = group.wait(group.begin_dispatch(x, ids, weights));
  EXPECT_EQ(batch.x.shape[0], 2);
  EXPECT_EQ(group.wait(group.begin_combine(batch.x, batch)).shape[0], 1);
  x.strides[1] = 2;
  expect_error<InvalidArgument>("stride 1 along a row, got 2",
                                [&] { group.dispatch(x, ids, weights); });
  expect_error<InvalidArgument>("this group's dispatch", [&] { group.combine(x, Batch()); });
}

}  // namespace
}  // namespace tokenferry::ep
