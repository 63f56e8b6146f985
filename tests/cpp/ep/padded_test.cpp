// DeepEP's low-latency layout, against a plain reference.
#include "ep/padded.hpp"

#include "ep/reference.hpp"

namespace tokenferry::ep {
namespace {

using Format = PaddedCalls::Format;

void check_fp8_row(const PaddedCalls& calls, std::int64_t local, std::int64_t row,
                   const Tokens& source, std::int64_t token) {
  const bool packed = calls.format == Format::fp8_packed_scales;
  const std::byte* codes = &calls.rows[((local * calls.room) + row) * source.hidden];
  for (std::int64_t first = 0; first < source.hidden; first += kScaledRun) {
    std::uint32_t largest = 0;
    for (auto h = first; h < first + kScaledRun; ++h) {
      largest = std::max(largest, magnitude(source.value(token, h)));
    }
    const float scale = fp8_scale(largest, packed);
    const std::int64_t run = first / kScaledRun;
    const std::uint32_t word =
        calls.scales[(((local * calls.columns) + (packed ? run / 4 : run)) * calls.room) + row];
    ASSERT_EQ(same_bits<float>(packed ? (word >> (8 * (run % 4)) & 255) << 23 : word), scale);
    for (auto h = first; h < first + kScaledRun; ++h) {
      ASSERT_EQ(std::to_integer<int>(codes[h]), narrow_to_fp8(source.value(token, h) / scale));
    }
  }
}

/// Checks a local expert's rows, and writes its outputs.
void check_and_run_expert(PaddedCalls& calls, const std::vector<Tokens>& everyone,
                          std::int64_t local) {
  const std::int64_t expert = calls.rig->shape().first() + local;
  std::int64_t row = 0;
  for (const Tokens& source : everyone) {
    for (std::int64_t token = 0; token < source.count; ++token) {
      const auto ids = std::span(source.ids).subspan(token * source.top_k, source.top_k);
      if (std::ranges::count(ids, expert) == 0) continue;
      if (calls.format != Format::plain) check_fp8_row(calls, local, row, source, token);
      for (std::int64_t h = 0; h < source.hidden; ++h) {
        const std::int64_t at = (((local * calls.room) + row) * source.hidden) + h;
        const float value = source.value(token, h);
        ASSERT_TRUE(calls.format != Format::plain ||
                    read_element(kBFloat16, calls.rows.data(), at) == value);
        testing::write_element(kBFloat16, calls.outputs.data(), at,
                               expert_function(kBFloat16, expert, value));
      }
      ++row;
    }
  }
  EXPECT_EQ(calls.counts[local], row);
  EXPECT_EQ(calls.running_counts[local], 100 + row);
}

/// A repeated id has one term, at its first slot, with the sum of its weights.
float weighted_sum(const Tokens& own, std::int64_t token, std::int64_t column) {
  const auto ids = std::span(own.ids).subspan(token * own.top_k, own.top_k);
  float sum = 0;
  for (auto id = ids.begin(); id != ids.end(); ++id) {
    if (*id < 0 || std::ranges::find(ids, *id) != id) continue;
    float weight = 0;
    for (std::size_t k = 0; k < ids.size(); ++k) {
      if (ids[k] == *id) weight += own.weights[(token * own.top_k) + k];
    }
    sum += weight * expert_function(kBFloat16, *id, own.value(token, column));
  }
  return rounded(kBFloat16, sum);
}

class Padded : public ::testing::TestWithParam<Path> {};

TEST_P(Padded, MatchesTheReferenceThoughTheInputsChangeBeforeTheFinish) {
  int round = 0;
  for (const Format format : {Format::plain, Format::fp8, Format::fp8_packed_scales}) {
    for (const int ranks : {1, 3}) {
      std::mt19937 random(++round);
      const int top_k = std::array{4, 32, 3}[round % 3];
      Scenario scenario{PaddedCalls::options(6, round == 2 ? 7 : 512, top_k, 9), ranks};
      for (int call = 0; call < 2; ++call) scenario.add_call(random, 9);
      testing::run_ranks(ranks, [&](testing::ThreadRank& self) {
        Rig rig(GetParam(), scenario.options, self, {.expert_rows = 9L * ranks});
        for (const auto& everyone : scenario.calls) {
          const Tokens& own = everyone[self.rank()];
          Tokens tokens = own;
          PaddedCalls calls(rig, tokens, format, 9L * ranks);
          const auto going = calls.dispatch();
          rig.synchronize();
          std::ranges::fill(tokens.rows, std::byte{0xff});
          const Outcome batch = rig->finish(going, {});
          rig.synchronize();
          for (int local = 0; local < calls.local; ++local) {
            check_and_run_expert(calls, everyone, local);
          }
          const auto coming = calls.combine(batch);
          rig.synchronize();
          std::ranges::fill(tokens.weights, NAN);
          const Tensor y = rig->finish(coming, {}).planes[0];
          rig->check();
          for (std::int64_t at = 0; at < y.elements(); ++at) {
            ASSERT_EQ(read_element(kBFloat16, y.data, at),
                      weighted_sum(own, at / own.hidden, at % own.hidden));
          }
        }
      });
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Paths, Padded, every_path(), path_name);

}  // namespace
}  // namespace tokenferry::ep
