#pragma once

#include "ep/rig.hpp"

// What an exchange must give, worked out from every rank's tokens.
namespace tokenferry::ep {

using testing::read_element;
using testing::rounded;

/// A group, and every rank's tokens for a few dispatches.
struct Scenario {
  ExpertGroupOptions options;
  int ranks = 1;
  std::vector<std::vector<Tokens>> calls{};
  std::vector<int> hosts = std::vector<int>(ranks);
  std::vector<bool> relays = std::vector<bool>(ranks);
  std::vector<std::vector<std::int64_t>> placement{};  ///< Without copies, each list rising.
  std::optional<std::size_t> eager_bytes{};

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
    for (int rank = 0; rank < std::ssize(placement); ++rank) {
      for (const auto expert : placement[rank]) owners[expert] = rank;
    }
    return owners;
  }

  /// The rank that adds up `owner`'s rows for `origin` last.
  [[nodiscard]] int collector(int origin, int owner) const {
    if (!relays[origin] || hosts[origin] == hosts[owner]) return owner;
    std::vector<int> there;
    for (int rank = 0; rank < ranks; ++rank) {
      if (hosts[rank] == hosts[owner]) there.push_back(rank);
    }
    return there[std::count(hosts.begin(), hosts.begin() + origin, hosts[origin]) % there.size()];
  }
};

inline float expert_function(DType dtype, std::int64_t expert, float value) {
  return rounded(dtype, value * static_cast<float>(1 + (expert % 7)));
}

/// Checks the batch row by row, and turns it into the experts' output.
inline void check_and_run_experts(const Scenario& scenario, const std::vector<Tokens>& call,
                                  int rank, const Outcome& batch) {
  const Tensor& x = batch.planes[0];
  const auto& options = scenario.options;
  const auto owners = scenario.owners();
  const auto* offsets = static_cast<const std::int32_t*>(batch.offsets.data);
  const auto* counts = static_cast<const std::int32_t*>(batch.counts.data);
  const auto* weights = static_cast<const float*>(batch.weights.data);
  std::int64_t row = 0;
  std::int64_t local = 0;
  const auto check_row = [&](std::int64_t expert, float weight, const auto& value) {
    ASSERT_LT(row, x.shape[0]);
    ASSERT_EQ(weights[row], weight);
    for (std::int64_t h = 0, at = row++ * options.hidden; h < options.hidden; ++h, ++at) {
      ASSERT_EQ(read_element(options.dtype, x.data, at), value(h));
      testing::write_element(options.dtype, x.data, at,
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
  EXPECT_TRUE(options.static_shapes || x.shape[0] == row);
}

struct Addend {
  int owner;
  float value;
};

/// The documented order: slot by slot, but the slots of another rank are added and rounded there.
// NOLINTNEXTLINE(misc-no-recursion): three deep.
inline float sum_in_order(const Scenario& scenario, const std::vector<Addend>& addends, int rank) {
  float sum = 0;
  std::uint64_t answered = 0;
  for (const auto [owner, value] : addends) {
    const int from = scenario.collector(rank, owner);
    if (scenario.options.invariant || owner == rank) {
      sum += value;
    } else if ((answered >> from & 1U) == 0) {
      answered |= std::uint64_t{1} << from;
      std::vector<Addend> theirs = addends;
      std::erase_if(theirs,
                    [&](Addend one) { return scenario.collector(rank, one.owner) != from; });
      sum += sum_in_order(scenario, theirs, from);
    }
  }
  return rounded(scenario.options.dtype, sum);
}

inline void check_sums(const Scenario& scenario, const Tokens& own, int rank, bool weighted,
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
    ASSERT_EQ(read_element(own.dtype, y.data, at), sum_in_order(scenario, addends, rank))
        << "token " << token;
  }
}

}  // namespace tokenferry::ep
