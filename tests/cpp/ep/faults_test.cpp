#include "ep/rig.hpp"
#include "support/expect.hpp"

namespace tokenferry::ep {
namespace {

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
  const Batch batch = tokens.dispatch(rig);
  const Tensor y = rig->combine(batch.x, batch, {});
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
    const Batch& own = batches[self.rank()];
    expect_error<InvalidArgument>(
        "rank 0 called combine (batch 1) and rank 1 called combine (batch 2)",
        [&] { rig->combine(own.x, own, {}); });
    expect_error<InvalidArgument>("rank 1 called combine (batch 1, weighted=False)", [&] {
      rig->combine(batches[0].x, batches[0], {self.rank() == 0});
    });
    expect_error<InvalidArgument>("rank 0 called dispatch (batch 3) and rank 1 called combine",
                                  [&] {
                                    if (self.rank() == 0) tokens.dispatch(rig);
                                    rig->combine(own.x, own, {});
                                  });
    expect_usable(rig);
  });
}

INSTANTIATE_TEST_SUITE_P(Paths, Faults, every_path(), path_name);

TEST(Census, AllRanksRefuseABatchThatInt32CannotNumber) {
  struct Counted {
    Note note;
    std::array<std::int32_t, 5> counts;
  };
  const Counted huge{{Call::dispatch, 1, 1 << 30}, {0, 1 << 30, 0, 1 << 30, 0}};
  const std::array notes{&huge.note, &huge.note};
  for (const int rank : {0, 1}) {
    const Shape shape{{2, 2}, rank, 1, false, kBFloat16, 2};
    std::vector<std::byte> block(HostTables::bytes(shape));
    expect_error<InvalidArgument>("rank 1 would get 2147483648",
                                  [&] { take_census(shape, 1, notes, {shape, block.data()}); });
  }
}

TEST(ExpertGroup, RefusesRowsThatAreNotContiguous) {
  ExpertGroup group(small());
  std::array<std::int64_t, 8> memory{};
  auto x = TensorView::contiguous(memory.data(), kBFloat16, {1, 8});
  const auto ids = TensorView::contiguous(memory.data(), kInt64, {1, 2});
  const auto weights = TensorView::contiguous(memory.data(), kFloat32, {1, 2});
  EXPECT_EQ(group.dispatch(x, ids, weights).x.shape[0], 2);
  x.strides[1] = 2;
  expect_error<InvalidArgument>("stride 1 along a row, got 2",
                                [&] { group.dispatch(x, ids, weights); });
  expect_error<InvalidArgument>("this group's dispatch", [&] { group.combine(x, Batch()); });
}

}  // namespace
}  // namespace tokenferry::ep
