#include "ep/reference.hpp"
#include "support/certificates.hpp"
#include "support/ucx.hpp"

namespace tokenferry::ep {
namespace {

using testing::ThreadRank;

Tuning tuning_of(const Scenario& scenario, int rank) {
  return {.host_name = concat(scenario.hosts[rank]),
          .choices = {{0, scenario.relays[rank], scenario.options.pack}},
          .eager_bytes = scenario.eager_bytes};
}

/// Opens all batches, each on a stream of its own, and combines them last first. With `deferred`
/// all calls of one kind are under way at once.
void play(Path path, Scenario& scenario, bool deferred = false) {
  testing::run_ranks(scenario.ranks, [&](ThreadRank& self) {
    const int rank = self.rank();
    Rig rig(path, scenario.options, self, tuning_of(scenario, rank));
    const std::size_t calls = scenario.calls.size();
    std::vector<Stream> streams;
    std::vector<Engine::Handle> going;
    for (auto& call : scenario.calls) {
      const Stream stream = streams.emplace_back(rig.new_stream());
      auto request = call[rank].request(rig);
      if (!scenario.placement.empty())
        request.placement_map = rig->map_placement(scenario.placement);
      going.push_back(rig->dispatch(request, {stream, deferred}));
      if (!deferred) rig->finish(going.back(), stream);
    }
    std::vector<Outcome> batches(calls);
    for (std::size_t i = calls; i-- > 0;) {
      Outcome& batch = batches[i] = rig->finish(going[i], streams[i]);
      rig.synchronize(streams[i]);
      check_and_run_experts(scenario, scenario.calls[i], rank, batch);
      going[i] = rig->combine({batch.routing, {batch.planes[0]}, i != 1}, {streams[i], deferred});
      if (!scenario.options.static_shapes) batch.routing.reset();
      if (!deferred) rig->finish(going[i], streams[i]);
    }
    std::vector<Tensor> results(calls);
    for (std::size_t turn = 0; turn < calls; ++turn) {
      const std::size_t i = (turn + rank) % calls;
      results[i] = rig->finish(going[i], streams[i]).planes[0];
      going[i].reset();
    }
    rig->close();
    for (std::size_t i = 0; i < calls; ++i) {
      check_sums(scenario, scenario.calls[i][rank], rank, i != 1, results[i]);
    }
  });
}

class Exchange : public ::testing::TestWithParam<Path> {
 protected:
  /// Plays random scenarios, after `change` has had its say.
  void play_random(unsigned count, const std::function<void(Scenario&)>& change) {
    for (unsigned seed = 0; seed < count && !HasFailure(); ++seed) {
      random_.seed(seed + (1000 * count));
      Scenario scenario{{.num_experts = one_of({1, 2, 7, 16, 300}),
                         .hidden = one_of({1, 3, 8, 72, 133}),
                         .top_k = one_of({1, 2, 3, 8, 32}),
                         .max_tokens = 24,
                         .dtype = std::array{kBFloat16, kFloat16, kFloat32}[seed % 3],
                         .invariant = seed % 4 == 3,
                         .expert_alignment = one_of({1, 1, 4, 5})},
                        one_of({1, 2, 3, 5, 8})};
      change(scenario);
      for (const int most_tokens : {3, 24, 8}) scenario.add_call(random_, most_tokens);
      // With the middle one, some ranks of a call use copies and others do not.
      const CopyFrom threshold(std::array{"0", "1500", "99999999"}[one_of({0, 1, 2})]);
      play(GetParam(), scenario, one_of({0, 1, 1}) == 1);
      EXPECT_FALSE(HasFailure()) << "seed " << seed;
    }
  }

  int one_of(std::initializer_list<int> values) {
    return values.begin()[random_() % values.size()];
  }

  void place_experts(Scenario& scenario) {
    scenario.placement.resize(scenario.ranks);
    for (int expert = 0; expert < scenario.options.num_experts; ++expert) {
      scenario.placement[random_() % scenario.ranks].push_back(expert);
    }
  }

  /// With the middle size, some rows of a call go with the headers and others do not.
  void spread_over_hosts(Scenario& scenario) {
    for (int& host : scenario.hosts) host = one_of({0, 0, 1, 1, 2});
    scenario.eager_bytes = one_of({0, 700, 1 << 18});
  }

  void choose_between_hosts(Scenario& scenario) {
    spread_over_hosts(scenario);
    scenario.options.pack = one_of({0, 1}) == 1;
    if (one_of({0, 0, 1}) == 1) place_experts(scenario);
    // Sealed GPUs without peer access are each a host of their own.
    const bool sealed = scenario.ranks <= 3 && one_of({0, 1}) == 1;
    if (sealed) scenario.options.credentials = testing::Certificates::of("member");
    for (int rank = 0; rank < scenario.ranks; ++rank) {
      scenario.relays[rank] =
          one_of({0, 1, 1}) == 1 && (!sealed || GetParam() != Path::gpu_through_host);
    }
  }

 private:
  std::mt19937 random_;
};

TEST_P(Exchange, MatchesTheReferenceOnOneHost) {
  play_random(30, [&](Scenario& scenario) {
    if (one_of({0, 0, 1}) == 1) place_experts(scenario);
  });
}

TEST_P(Exchange, MatchesTheReferenceWithFixedShapes) {
  play_random(12, [](Scenario& scenario) { scenario.options.static_shapes = true; });
}

TEST_P(Exchange, MatchesTheReferenceAcrossHosts) {
  play_random(24, [&](Scenario& scenario) { choose_between_hosts(scenario); });
}

TEST_P(Exchange, MatchesTheReferenceWithFixedShapesAcrossHosts) {
  play_random(7, [&](Scenario& scenario) {
    scenario.options.static_shapes = true;
    spread_over_hosts(scenario);
  });
}

TEST_P(Exchange, MatchesTheReferenceOverUcx) {
  const testing::OverUcx ucx;
  if (!ucx.problem.empty()) GTEST_SKIP() << ucx.problem;
  play_random(GetParam() == Path::cpu ? 8 : 3, [&](Scenario& scenario) {
    scenario.options.static_shapes = one_of({0, 0, 1}) == 1;
    scenario.options.static_shapes ? spread_over_hosts(scenario) : choose_between_hosts(scenario);
  });
}

TEST_P(Exchange, HandlesRowsLongerThanABlock) {
  std::mt19937 random(1);
  for (const int hidden : {1027, 7168}) {
    Scenario scenario{{.num_experts = 6, .hidden = hidden, .top_k = 3, .max_tokens = 64}, 2, {}};
    for (int call = 0; call < 2; ++call) scenario.add_call(random, 30);
    play(GetParam(), scenario);
  }
}

TEST_P(Exchange, HandlesMoreTilesThanOneRunOfThreads) {
  std::mt19937 random(2);
  Scenario scenario{{.num_experts = 20, .hidden = 2, .top_k = 30, .max_tokens = 600}, 2, {}};
  scenario.calls.push_back(
      {Tokens(scenario.options, 600, random), Tokens(scenario.options, 257, random)});
  play(GetParam(), scenario);
}

TEST_P(Exchange, ATokenCrossesOnceForAllItsExpertsOnARank) {
  testing::run_ranks(2, [&](ThreadRank& self) {
    const ExpertGroupOptions options{
        .num_experts = 8, .hidden = 1024, .top_k = 4, .max_tokens = 1 << 20};
    std::mt19937 random(self.rank());
    Tokens tokens(options, 50, random);
    for (int slot = 0; slot < 200; ++slot) tokens.ids[slot] = (slot % 4) + (4 * (1 - self.rank()));
    Rig rig(GetParam(), options, self);
    const Outcome batch = tokens.dispatch(rig);
    const Tensor y = rig.combine(batch);
    rig->check();
    EXPECT_EQ(batch.planes[0].shape[0], 200);
    EXPECT_EQ(rig->stats().replies_sent, 50);
    EXPECT_EQ(rig->stats().replies_received, 50);
    EXPECT_EQ(rig->stats().through_host, GetParam() != Path::gpu_peers);
    // Windows in device memory come in blocks of 2 MiB.
    EXPECT_LE(rig->stats().buffer_bytes, GetParam() == Path::gpu_peers ? 5 << 20 : 3 * 100 * 2048);
  });
}

TEST_P(Exchange, APipelineReusesItsBuffersWhileThePeersLag) {
  const CopyFrom threshold("0");
  std::mt19937 random(3);
  Scenario scenario{{.num_experts = 6, .hidden = 40, .top_k = 3, .max_tokens = 64}, 3};
  for (int call = 0; call < 30; ++call) scenario.add_call(random, 20);
  testing::run_ranks(3, [&](ThreadRank& self) {
    Rig rig(GetParam(), scenario.options, self);
    std::vector<Engine::Handle> going;
    std::vector<Outcome> batches;
    std::int64_t early_bytes = 0;
    for (auto& call : scenario.calls) {
      going.push_back(rig->dispatch(call[self.rank()].request(rig), {{}, true}));
      const int ahead = 1 + self.rank();
      if (std::ssize(going) > ahead) rig->finish(going.end()[-1 - ahead], {});
      if (going.size() == 15) early_bytes = rig->stats().buffer_bytes;
    }
    batches.reserve(going.size());
    for (const auto& call : going) batches.push_back(rig->finish(call, {}));
    rig->check();
    EXPECT_LE(rig->stats().buffer_bytes, early_bytes * 3 / 2);
    EXPECT_EQ(rig->stats().copied_calls, GetParam() == Path::cpu ? 0 : 30);
    for (std::size_t i = 0; i < batches.size(); ++i) {
      check_and_run_experts(scenario, scenario.calls[i], self.rank(), batches[i]);
    }
  });
}

TEST_P(Exchange, CopiesOfAnExpertShareItsTokens) {
  testing::run_ranks(3, [&](ThreadRank& self) {
    const ExpertGroupOptions options{.num_experts = 2, .hidden = 4, .top_k = 2, .max_tokens = 400};
    std::mt19937 random(self.rank());
    Tokens tokens(options, 301, random);
    for (int slot = 0; slot < 602; ++slot) tokens.ids[slot] = (slot % 2) - 1;
    std::ranges::fill(tokens.weights, 1.0F);
    Rig rig(GetParam(), options, self);
    auto request = tokens.request(rig);
    request.placement_map = rig->map_placement({{1, 0}, {0}, {0, 1}});
    const Outcome batch = rig->finish(rig->dispatch(request, {}), {});
    const Tensor y = rig.combine(batch);
    rig->check();
    EXPECT_EQ(batch.planes[0].shape[0], 301);
    for (int at = 0; at < 301 * 4; ++at) {
      ASSERT_EQ(read_element(kBFloat16, y.data, at), tokens.value(at / 4, at % 4));
    }
    EXPECT_EQ(rig->expert_counts(false), (std::vector<std::int64_t>{903, 0}));
  });
}

INSTANTIATE_TEST_SUITE_P(Paths, Exchange, every_path(), path_name);

}  // namespace
}  // namespace tokenferry::ep
