
#include "ep/rig.hpp"

namespace tokenferry::ep {
namespace {

using testing::read_element;
using testing::rounded;
using testing::ThreadRank;

/// A group, and every rank's tokens for a few dispatches.
struct Scenario {
  ExpertGroupOptions options;
  int ranks = 1;
  std::vector<std::vector<Tokens>> calls;

  void add_call(std::mt19937& random, int most_tokens) {
    auto& call = calls.emplace_back();
    for (int rank = 0; rank < ranks; ++rank) {
      call.emplace_back(options, random() % 4 == 0 ? 0 : 1 + (random() % most_tokens), random);
    }
  }

  /// Found by dealing the experts out, not by the engine's arithmetic.
  [[nodiscard]] std::vector<int> owners() const {
    std::vector<int> owners(options.num_experts);
    for (std::size_t i = 0; i < owners.size(); ++i) owners[i] = static_cast<int>(i) % ranks;
    std::ranges::sort(owners);
    return owners;
  }
};

float expert_function(DType dtype, std::int64_t expert, float value) {
  return rounded(dtype, value * static_cast<float>(1 + (expert % 7)));
}

/// Checks the batch row by row, and turns it into the experts' output.
void check_and_run_experts(const Scenario& scenario, const std::vector<Tokens>& call, int rank,
                           const Batch& batch) {
  const auto& options = scenario.options;
  const auto owners = scenario.owners();
  const auto* offsets = static_cast<const std::int32_t*>(batch.offsets.data);
  const auto* counts = static_cast<const std::int32_t*>(batch.counts.data);
  const auto* weights = static_cast<const float*>(batch.weights.data);
  std::int64_t row = 0;
  std::int64_t local = 0;
  const auto check_row = [&](std::int64_t expert, float weight, const auto& value) {
    ASSERT_LT(row, batch.x.shape[0]);
    ASSERT_EQ(weights[row], weight);
    for (std::int64_t h = 0, at = row++ * options.hidden; h < options.hidden; ++h, ++at) {
      ASSERT_EQ(read_element(options.dtype, batch.x.data, at), value(h));
      testing::write_element(options.dtype, batch.x.data, at,
                             expert_function(options.dtype, expert, value(h)));
    }
  };
  for (std::int64_t expert = 0; expert < options.num_experts; ++expert) {
    if (owners[expert] != rank) continue;
    ASSERT_EQ(offsets[local], row);
    for (const Tokens& source : call) {
      for (std::int64_t slot = 0; slot < std::ssize(source.ids); ++slot) {
        if (source.ids[slot] != expert) continue;
        ASSERT_NO_FATAL_FAILURE(check_row(expert, source.weights[slot], [&](auto h) {
          return source.value(slot / options.top_k, h);
        }));
      }
    }
    ASSERT_EQ(counts[local], row - offsets[local]);
    while (row % options.expert_alignment != 0) {
      ASSERT_NO_FATAL_FAILURE(check_row(expert, 0.0F, [](auto) { return 0.0F; }));
    }
    ++local;
  }
  EXPECT_EQ(batch.offsets.shape[0], local + 1);
  EXPECT_EQ(offsets[local], row);
  EXPECT_EQ(batch.x.shape[0], row);
}

struct Addend {
  int owner;
  float value;
};

/// The documented order: slot by slot, but the slots of another rank are added and rounded there.
float sum_in_order(const ExpertGroupOptions& options, const std::vector<Addend>& addends,
                   int rank) {
  float sum = 0;
  std::uint64_t answered = 0;
  for (const auto [owner, value] : addends) {
    if (options.invariant || owner == rank) {
      sum += value;
    } else if ((answered >> owner & 1U) == 0) {
      answered |= std::uint64_t{1} << owner;
      float reply = 0;
      for (const Addend& other : addends) reply += other.owner == owner ? other.value : 0;
      sum += rounded(options.dtype, reply);
    }
  }
  return rounded(options.dtype, sum);
}

void check_sums(const Scenario& scenario, const Tokens& own, int rank, bool weighted,
                const Tensor& y) {
  const auto owners = scenario.owners();
  ASSERT_EQ(y.shape[0], own.count);
  std::vector<Addend> addends;
  for (std::int64_t at = 0; at < own.count * own.hidden; ++at) {
    const std::int64_t token = at / own.hidden;
    addends.clear();
    for (auto slot = token * own.top_k; slot < (token + 1) * own.top_k; ++slot) {
      if (own.ids[slot] < 0) continue;
      const float row =
          expert_function(own.dtype, own.ids[slot], own.value(token, at % own.hidden));
      addends.push_back({owners[own.ids[slot]], weighted ? own.weights[slot] * row : row});
    }
    ASSERT_EQ(read_element(own.dtype, y.data, at), sum_in_order(scenario.options, addends, rank))
        << "token " << token;
  }
}

/// Opens all batches, each on a stream of its own, and combines them last first.
void play(Path path, Scenario& scenario) {
  testing::run_ranks(scenario.ranks, [&](ThreadRank& self) {
    Rig rig(path, scenario.options, self);
    const std::size_t calls = scenario.calls.size();
    std::vector<Stream> streams;
    std::vector<Batch> batches;
    for (auto& call : scenario.calls) {
      streams.push_back(rig.new_stream());
      batches.push_back(call[self.rank()].dispatch(rig, streams.back()));
    }
    std::vector<Tensor> results(calls);
    for (std::size_t i = calls; i-- > 0;) {
      rig.synchronize(streams[i]);
      check_and_run_experts(scenario, scenario.calls[i], self.rank(), batches[i]);
      results[i] = rig->combine(batches[i].x, batches[i], {i != 1, streams[i]});
      batches[i].routing.reset();
    }
    rig->close();
    for (std::size_t i = 0; i < calls; ++i) {
      check_sums(scenario, scenario.calls[i][self.rank()], self.rank(), i != 1, results[i]);
    }
  });
}

class Exchange : public ::testing::TestWithParam<Path> {};

TEST_P(Exchange, MatchesTheReferenceOnRandomCases) {
  for (unsigned seed = 0; seed < 40 && !HasFailure(); ++seed) {
    std::mt19937 random(seed);
    const auto one_of = [&](std::initializer_list<int> values) {
      return values.begin()[random() % values.size()];
    };
    Scenario scenario{{.num_experts = one_of({1, 2, 7, 16, 300}),
                       .hidden = one_of({1, 3, 8, 72, 133}),
                       .top_k = one_of({1, 2, 3, 8, 32}),
                       .max_tokens = 64,
                       .dtype = std::array{kBFloat16, kFloat16, kFloat32}[seed % 3],
                       .invariant = seed % 4 == 3,
                       .expert_alignment = one_of({1, 1, 4, 5})},
                      one_of({1, 2, 3, 5, 8}),
                      {}};
    for (const int most_tokens : {3, 24, 8}) scenario.add_call(random, most_tokens);
    play(GetParam(), scenario);
    EXPECT_FALSE(HasFailure()) << "seed " << seed;
  }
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
    const Batch batch = tokens.dispatch(rig);
    const Tensor y = rig->combine(batch.x, batch, {});
    rig->check();
    EXPECT_EQ(batch.x.shape[0], 200);
    EXPECT_EQ(rig->stats().replies_sent, 50);
    EXPECT_EQ(rig->stats().replies_received, 50);
    EXPECT_EQ(rig->stats().through_host, GetParam() != Path::gpu_peers);
    // Windows in device memory come in blocks of 2 MiB.
    EXPECT_LE(rig->stats().buffer_bytes, GetParam() == Path::gpu_peers ? 5 << 20 : 3 * 100 * 2048);
  });
}

INSTANTIATE_TEST_SUITE_P(Paths, Exchange, every_path(), path_name);

}  // namespace
}  // namespace tokenferry::ep
