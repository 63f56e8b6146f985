// What happens to rows on their way: quantising, and the weighting of a backward pass.
#include "ep/reference.hpp"

namespace tokenferry::ep {
namespace {

using testing::ThreadRank;

class Fused : public ::testing::TestWithParam<Path> {
 protected:
  /// Gives `check` a rank's tokens and their plain batch, over shapes that reach each kernel.
  static void each_case(const std::function<void(Rig&, Tokens&, const Outcome&)>& check) {
    const CopyFrom threshold("2000");
    int round = 0;
    for (const int hidden : {1, 136, 2051, 4104}) {
      for (const DType dtype : {kBFloat16, kFloat16, kFloat32}) {
        const ExpertGroupOptions options{.num_experts = 5,
                                         .hidden = hidden,
                                         .top_k = 3,
                                         .max_tokens = 6,
                                         .dtype = dtype,
                                         .static_shapes = ++round % 4 == 0};
        testing::run_ranks(1 + (round % 5 % 3), [&](ThreadRank& self) {
          std::mt19937 random((round * 8) + self.rank());
          Tokens tokens(options, 6 - (3 * self.rank()), random);
          Rig rig(GetParam(), options, self, {.host_name = concat(round % 2 * self.rank() / 2)});
          check(rig, tokens, tokens.dispatch(rig));
        });
      }
    }
  }

  static std::int64_t rows_of(const Outcome& batch) {
    return static_cast<const std::int32_t*>(batch.offsets.data)[batch.offsets.shape[0] - 1];
  }
};

TEST_P(Fused, QuantisesAsScalarCodeDoes) {
  each_case([](Rig& rig, Tokens& tokens, const Outcome& plain) {
    auto request = tokens.request(rig);
    request.fp8 = true;
    request.power_of_two = tokens.dtype == kFloat16;
    const Outcome batch = rig->finish(rig->dispatch(request, {{}, true}), {});
    rig->check();
    const auto* codes = static_cast<const std::uint8_t*>(batch.planes[0].data);
    const auto* scale = static_cast<const float*>(batch.planes[1].data);
    const auto value = [&](auto at) {
      return read_element(tokens.dtype, plain.planes[0].data, at);
    };
    for (std::int64_t first = 0; first < rows_of(plain) * tokens.hidden; ++scale) {
      const auto end = std::min(first + kScaledRun, round_up(first + 1, tokens.hidden));
      std::uint32_t largest = 0;
      for (auto at = first; at < end; ++at) largest = std::max(largest, magnitude(value(at)));
      ASSERT_EQ(*scale, fp8_scale(largest, request.power_of_two));
      for (; first < end; ++first) ASSERT_EQ(codes[first], narrow_to_fp8(value(first) / *scale));
    }
  });
}

TEST_P(Fused, QuantisesToInt8WithOneScaleForARow) {
  each_case([](Rig& rig, Tokens& tokens, const Outcome& plain) {
    auto request = tokens.request(rig);
    request.int8 = true;
    const Outcome batch = rig->finish(rig->dispatch(request, {{}, true}), {});
    rig->check();
    ASSERT_EQ(batch.planes[0].dtype, kInt8);
    ASSERT_EQ(batch.planes[1].shape[1], 1);
    const auto* codes = static_cast<const std::int8_t*>(batch.planes[0].data);
    const auto value = [&](auto at) {
      return read_element(tokens.dtype, plain.planes[0].data, at);
    };
    for (std::int64_t row = 0; row < rows_of(plain); ++row) {
      const std::int64_t first = row * tokens.hidden;
      float largest = 0;
      for (auto at = first; at < first + tokens.hidden; ++at)
        largest = std::max(largest, std::abs(value(at)));
      const float scale = read_element(kFloat32, batch.planes[1].data, row);
      ASSERT_EQ(scale, std::max(largest / 127, 0x1p-126F));
      for (auto at = first; at < first + tokens.hidden; ++at)
        ASSERT_EQ(codes[at], std::lrint(value(at) / scale));
    }
  });
}

TEST_P(Fused, WeighsRowsAndTakesTheirDotProducts) {
  each_case([](Rig& rig, Tokens& tokens, const Outcome& batch) {
    const Followup request{batch.routing, {tokens.request(rig).x}, true, batch.planes[0]};
    const Outcome back = rig->finish(rig->scatter(request, {{}, true}), {});
    rig->check();
    for (std::int64_t row = 0; row < rows_of(batch); ++row) {
      const float weight = read_element(kFloat32, batch.weights.data, row);
      double dot = 0;
      for (auto at = row * tokens.hidden; at < (row + 1) * tokens.hidden; ++at) {
        const float value = read_element(tokens.dtype, batch.planes[0].data, at);
        ASSERT_EQ(read_element(tokens.dtype, back.planes[0].data, at),
                  rounded(tokens.dtype, weight * value));
        dot += value * value;
      }
      ASSERT_NEAR(read_element(kFloat32, back.weights.data, row), dot, 1e-5 * dot);
    }
    for (auto at = rows_of(batch) * tokens.hidden; at < back.planes[0].elements(); ++at) {
      ASSERT_EQ(read_element(tokens.dtype, back.planes[0].data, at), 0);
      ASSERT_EQ(read_element(kFloat32, back.weights.data, at / tokens.hidden), 0);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Paths, Fused, every_path(), path_name);

}  // namespace
}  // namespace tokenferry::ep
