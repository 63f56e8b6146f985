// What only a static exchange does: its signals, and its layout on the device.
#include <cmath>
#include <deque>

#include "ep/reference.hpp"
#include "support/expect.hpp"

namespace tokenferry::ep {
namespace {

using namespace std::chrono_literals;
using testing::expect_error;
using testing::run_ranks;
using testing::ThreadRank;

ExpertGroupOptions few_tokens() {
  return {.num_experts = 6, .hidden = 16, .top_k = 2, .max_tokens = 5, .static_shapes = true};
}

bool all_nan(const Tensor& rows) {
  for (std::int64_t at = 0; at < rows.elements(); ++at) {
    if (!std::isnan(read_element(rows.dtype, rows.data, at))) return false;
  }
  return rows.elements() > 0;
}

void expect_round_trip(Rig& rig, Scenario& scenario, int rank) {
  const Outcome batch = scenario.calls[0][rank].dispatch(rig);
  rig.synchronize();
  check_and_run_experts(scenario, scenario.calls[0], rank, batch);
  const Tensor y = rig.combine(batch);
  rig->check();
  check_sums(scenario, scenario.calls[0][rank], rank, true, y);
}

Scenario one_call(const ExpertGroupOptions& options, int ranks) {
  std::mt19937 random(1);
  Scenario scenario{options, ranks};
  scenario.calls.resize(1);
  for (int rank = 0; rank < ranks; ++rank) {
    scenario.calls[0].emplace_back(options, options.max_tokens - rank, random);
  }
  return scenario;
}

/// Rank 1 is on a host of its own, if `apart`.
Tuning hosts_of(const ThreadRank& self, bool apart = true) {
  return {.host_name = apart && self.rank() == 1 ? "b" : "a"};
}

class Static : public ::testing::TestWithParam<Path> {};

void disagree(Path path, bool apart) {
  Scenario scenario = one_call(few_tokens(), 3);
  run_ranks(3, [&](ThreadRank& self) {
    Rig rig(path, few_tokens(), self, hosts_of(self, apart));
    Tokens& tokens = scenario.calls[0][self.rank()];
    const bool odd = self.rank() == 1;
    const std::array batches{tokens.dispatch(rig), tokens.dispatch(rig)};
    const auto expect_refused = [&](const std::string& words, const Tensor& result) {
      self.meet();
      expect_error<InvalidArgument>(words, [&] { rig->check(); });
      EXPECT_TRUE(all_nan(result)) << words;
      self.meet();
    };
    expect_refused("(of the batch from call 2)", rig.combine(batches[odd ? 1 : 0]));
    expect_refused("weighted=False", rig.combine(batches[0], odd));

    const Followup backward{batches[odd ? 1 : 0].routing, {tokens.request(rig).x}, true};
    expect_refused("the backward pass of combine",
                   rig->finish(rig->scatter(backward, {}), {}).planes[0]);

    auto request = tokens.request(rig);
    request.fp8 = odd;
    const Outcome mixed = rig->finish(rig->dispatch(request, {}), {});
    const Outcome rows = odd ? batches[0] : mixed;
    const auto sums = rig->combine({mixed.routing, {rows.planes[0]}, true}, {});
    expect_refused("the same wire_dtype", rig->finish(sums, {}).planes[0]);

    odd ? void(tokens.dispatch(rig)) : void(rig.combine(batches[0]));
    expect_error<InvalidArgument>("called dispatch", [&] { rig->check(); });
    self.meet();
    expect_round_trip(rig, scenario, self.rank());
  });
}

TEST_P(Static, EveryKindOfDisagreementGivesNanAndAnErrorOnAllRanks) { disagree(GetParam(), false); }
TEST_P(Static, DisagreementBetweenHostsDoesToo) { disagree(GetParam(), true); }

void leave_calls_open(Path path, bool apart) {
  Scenario scenario = one_call(few_tokens(), 3);
  run_ranks(3, [&](ThreadRank& self) {
    Rig rig(path, few_tokens(), self, hosts_of(self, apart));
    Tokens& tokens = scenario.calls[0][self.rank()];
    const Outcome batch = tokens.dispatch(rig);
    for (int round = 0; round < 6; ++round) {
      const std::array calls{rig->dispatch(tokens.request(rig), {{}, true}),
                             rig->combine({batch.routing, {batch.planes[0]}}, {{}, true})};
      if (round % 3 == self.rank()) rig->finish(calls[round % 2], {});
    }
    expect_round_trip(rig, scenario, self.rank());
  });
}

TEST_P(Static, CallsThatNobodyWaitsForReleaseThePeers) { leave_calls_open(GetParam(), false); }
TEST_P(Static, CallsThatNobodyWaitsForReleaseOtherHosts) { leave_calls_open(GetParam(), true); }

TEST_P(Static, ARankOfAnotherHostThatLeavesIsNamed) {
  Scenario scenario = one_call(few_tokens(), 3);
  run_ranks(3, [&](ThreadRank& self) {
    Rig rig(GetParam(), few_tokens(), self, hosts_of(self));
    expect_round_trip(rig, scenario, self.rank());
    self.meet();
    if (self.rank() == 1) return;
    const auto lost = expect_error<PeerLost>("", [&] {
      rig.combine(scenario.calls[0][self.rank()].dispatch(rig));
      rig->check();
    });
    EXPECT_TRUE(lost && lost->ranks() == std::vector{1});
  });
}

TEST_P(Static, NoKernelSeesAnotherHostsImpossibleRouting) {
  struct Damage {
    int part;
    std::size_t at;
    const char* words;
  };
  // The header's first count, and the first slot's expert.
  for (const Damage damage :
       {Damage{0, 16 + 40 + 3, "a negative count"}, {1, 3, "names no expert"}}) {
    Scenario scenario = one_call(few_tokens(), 2);
    std::ranges::fill(scenario.calls[0][1].ids, 0);
    run_ranks(2, [&](ThreadRank& self) {
      Rig rig(GetParam(), few_tokens(), self, hosts_of(self));
      int parts = 0;
      self.tap = [&](int, ThreadRank::Bytes& part) {
        if (self.rank() == 1 && parts++ == damage.part) part.at(damage.at) ^= std::byte{0x80};
      };
      expect_error<Error>(self.rank() == 0 ? damage.words : "", [&] {
        rig.combine(scenario.calls[0][self.rank()].dispatch(rig));
        rig->check();
      });
      rig->close();
    });
  }
}

TEST_P(Static, RoutesMoreTokensThanOneBlockTakes) {
  const ExpertGroupOptions options{.num_experts = 70,
                                   .hidden = 2,
                                   .top_k = 17,
                                   .max_tokens = 260,
                                   .expert_alignment = 3,
                                   .static_shapes = true};
  Scenario scenario = one_call(options, 2);
  run_ranks(2, [&](ThreadRank& self) {
    Rig rig(GetParam(), options, self);
    expect_round_trip(rig, scenario, self.rank());
  });
}

TEST_P(Static, AllRanksLearnOfOneWithoutRoom) {
  auto options = few_tokens();
  options.max_rows = 20;
  Scenario scenario = one_call(options, 3);
  run_ranks(3, [&](ThreadRank& self) {
    Rig rig(GetParam(), options, self);
    Tokens crowded = scenario.calls[0][self.rank()];
    std::ranges::fill(crowded.ids, 5);
    rig.combine(crowded.dispatch(rig));
    expect_error<InvalidArgument>("rank 2 would have got 24", [&] { rig->check(); });
    expect_round_trip(rig, scenario, self.rank());
  });
}

TEST_P(Static, ARankThatIsLateIsNamedAtTheTimeout) {
  Scenario scenario = one_call(few_tokens(), 2);
  run_ranks(2, [&](ThreadRank& self) {
    auto options = few_tokens();
    options.timeout = self.rank() == 0 ? 2s : 100s;
    Rig rig(GetParam(), options, self);
    const auto round_trip = [&] {
      rig.combine(scenario.calls[0][self.rank()].dispatch(rig));
      rig->check();
    };
    if (self.rank() == 0) expect_error<PeerLost>("rank 1 did not arrive within 2 s", round_trip);
    self.meet();
    if (self.rank() == 1) expect_error<PeerLost>("rank 0 gave up waiting", round_trip);
  });
}

INSTANTIATE_TEST_SUITE_P(Paths, Static, every_path(), path_name);

// Each rank's sums wait for a peer whose kernels need SMs that other groups' sums hold.
TEST(GpuStatic, SumsThatWaitLeaveRoomForOtherStreams) {
  auto options = few_tokens();
  options.max_tokens = 40;
  options.timeout = 30s;
  Scenario scenario = one_call(options, 2);
  run_ranks(2, [&](ThreadRank& self) {
    const int rank = self.rank();
    std::deque<Rig> rigs;
    std::vector<Outcome> batches;
    for (int group = 0; group < 6; ++group) {
      Rig& rig = rigs.emplace_back(Path::gpu_peers, options, self);
      batches.push_back(scenario.calls[0][rank].dispatch(rig));
      rig->check();
      check_and_run_experts(scenario, scenario.calls[0], rank, batches.back());
    }
    std::vector<Tensor> sums;
    for (int turn = 0; turn < 6; ++turn) {
      const int group = (turn + (3 * rank)) % 6;
      if (turn == 3) std::this_thread::sleep_for(300ms);
      sums.push_back(rigs[group].combine(batches[group], true, rigs[group].new_stream()));
    }
    for (Rig& rig : rigs) rig->check();
    for (const Tensor& y : sums) check_sums(scenario, scenario.calls[0][rank], rank, true, y);
  });
}

TEST(StaticAcrossHosts, SendsOnlyTheRowsThatAreNeededUntilItForgetsTheDispatch) {
  auto options = few_tokens();
  options.hidden = 2048;
  options.max_tokens = 16;
  Scenario scenario = one_call(options, 2);
  for (const int rank : {0, 1}) {  // One token crosses.
    Tokens& tokens = scenario.calls[0][rank];
    std::ranges::fill(tokens.weights, 1.0F);
    std::ranges::fill(tokens.ids, 3 * rank);
    tokens.ids[6] = 3 * (1 - rank);
  }
  run_ranks(2, [&](ThreadRank& self) {
    Rig rig(Path::cpu, options, self, hosts_of(self));
    Tokens& tokens = scenario.calls[0][self.rank()];
    auto rows = [&, before = std::int64_t{0}]() mutable {
      const std::int64_t now = rig->stats().network_bytes;
      return (now - std::exchange(before, now)) / 4096;
    };
    const Outcome batch = tokens.dispatch(rig);
    EXPECT_EQ(rows(), 1);
    check_and_run_experts(scenario, scenario.calls[0], self.rank(), batch);
    for (int call = 2; call < 1027; ++call) {
      const Tensor y = rig.combine(batch);
      ASSERT_EQ(rows(), call <= 1024 ? 1 : 16) << call;
      if (call >= 1024) check_sums(scenario, tokens, self.rank(), true, y);
    }
  });
}

// Work that the proxy queued could lie behind the kernel that waits for it, where streams share one
// hardware queue: under CUDA_DEVICE_MAX_CONNECTIONS=1 they all do.
TEST(GpuStatic, AGraphReplaysAcrossHostsAndTheProxyNeverCallsTheDevice) {
  std::mt19937 random(2);
  Scenario scenario{few_tokens(), 3};
  for (int step = 0; step < 4; ++step) {
    auto& call = scenario.calls.emplace_back();
    for (int rank = 0; rank < 3; ++rank) call.emplace_back(few_tokens(), 5, random);
  }
  run_ranks(3, [&](ThreadRank& self) {
    const int rank = self.rank();
    Rig rig(Path::gpu_peers, few_tokens(), self, hosts_of(self));
    const Stream stream = rig.new_stream();
    Tokens inputs = scenario.calls[0][rank];
    Outcome batch;
    Tensor y;
    const auto out = rig.gpu().capture(stream, [&] { batch = inputs.dispatch(rig, stream); });
    const auto back = rig.gpu().capture(stream, [&] { y = rig.combine(batch, true, stream); });
    for (auto& call : scenario.calls) {
      std::ranges::copy(call[rank].ids, inputs.ids.begin());
      std::ranges::copy(call[rank].weights, inputs.weights.begin());
      call[rank].rows = inputs.rows;
      call[rank].stride = inputs.stride;
      self.meet();
      std::ignore = rig.gpu().take_counts();
      rig.gpu().replay(out, stream);
      rig.synchronize(stream);
      check_and_run_experts(scenario, call, rank, batch);
      rig.gpu().replay(back, stream);
      rig.synchronize(stream);
      check_sums(scenario, call[rank], rank, true, y);
      const auto counts = rig.gpu().take_counts();
      EXPECT_EQ(counts.launches.size(), 5);
      EXPECT_EQ(counts.copies + counts.allocations, 0);
    }
    rig->check();
  });
}

TEST(GpuStatic, ACallThatIsUnderWayMeetsNoCaptureAndNoReplay) {
  Scenario scenario = one_call(few_tokens(), 2);
  run_ranks(2, [&](ThreadRank& self) {
    Rig rig(Path::gpu_peers, few_tokens(), self);
    Tokens& tokens = scenario.calls[0][self.rank()];
    const Stream stream = rig.new_stream();
    const auto graph =
        rig.gpu().capture(stream, [&] { rig.combine(tokens.dispatch(rig, stream), true, stream); });
    std::mt19937 random(1);
    Tokens one(few_tokens(), 1, random);
    const auto open = rig->dispatch(one.request(rig), {stream, true});
    rig.gpu().capture(stream, [&] {
      expect_error<InvalidArgument>("wait for every handle", [&] { tokens.dispatch(rig, stream); });
    });
    rig.gpu().replay(graph, stream);
    expect_error<PeerLost>("a graph was replayed while a call", [&] {
      rig->finish(open, stream);
      rig.synchronize(stream);
      rig->check();
    });
  });
}

}  // namespace
}  // namespace tokenferry::ep
