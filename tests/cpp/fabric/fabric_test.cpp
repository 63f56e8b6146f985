#include "fabric/fabric.hpp"

#include <algorithm>
#include <stdexcept>

#include "support/expect.hpp"
#include "support/model_gpu.hpp"
#include "support/thread_ranks.hpp"

namespace tokenferry::fabric {
namespace {

using namespace std::chrono_literals;
using testing::expect_error;
using testing::run_ranks;
using testing::ThreadRank;

FabricOptions options(Seconds timeout = 60s) { return {"test", {{"size", "1"}}, 1, {timeout, {}}}; }

void trade(Fabric& fabric) {
  fabric.outbox(1);
  const std::byte note{};
  fabric.exchange("trade", {&note, 1});
}

void expect_lost(const std::string& words, const std::vector<int>& ranks, Fabric& fabric) {
  const auto lost = expect_error<PeerLost>(words, [&] { trade(fabric); });
  EXPECT_EQ(lost ? lost->ranks() : std::vector<int>(), ranks);
}

TEST(Fabric, EveryRankReadsEveryOutboxAsTheyGrow) {
  run_ranks(3, [](ThreadRank& self) {
    Fabric fabric(self, device::open_cpu(), options());
    const auto size = [](int round, int rank) { return 1 + (round * (rank + 1) * 97); };
    const auto mark = [](int round, int rank) {
      return static_cast<std::byte>((round * 3) + rank);
    };
    for (int round = 0; round < 300; ++round) {
      const std::byte mine = mark(round, self.rank());
      std::fill_n(fabric.outbox(size(round, self.rank())), size(round, self.rank()), mine);
      fabric.exchange("trade", {&mine, 1});
      for (int rank = 0; rank < 3; ++rank) {
        ASSERT_EQ(*fabric.note_of(rank), mark(round, rank));
        ASSERT_EQ(fabric.outbox_of(rank)[size(round, rank) - 1], mark(round, rank));
      }
    }
  });
}

TEST(Fabric, UsesHostMemoryUnlessEveryRankReachesEveryOther) {
  for (const int without : {-1, 1}) {
    run_ranks(3, [&](ThreadRank& self) {
      const Fabric fabric(self, std::make_shared<testing::ModelGpu>(self.rank() != without),
                          options());
      EXPECT_EQ(fabric.kind(), without < 0 ? Window::Kind::device : Window::Kind::host);
    });
  }
}

TEST(Fabric, SaysWhichSettingDiffers) {
  run_ranks(3, [](ThreadRank& self) {
    auto mine = options();
    mine.settings.emplace_back("hidden", self.rank() == 2 ? "8" : "4");
    expect_error<InvalidArgument>("rank 0 has hidden=4 and rank 2 has hidden=8",
                                  [&] { const Fabric fabric(self, device::open_cpu(), mine); });
  });
}

TEST(Fabric, NamesARankThatLeft) {
  run_ranks(3, [](ThreadRank& self) {
    Fabric fabric(self, device::open_cpu(), options());
    trade(fabric);
    if (self.rank() == 1) return;
    expect_lost("rank 1 left the group", {1}, fabric);
    expect_error<PeerLost>("the group has ended", [&] { fabric.check("later"); });
  });
}

TEST(Fabric, NamesTheRanksThatAreLateAndTellsThemAfterwards) {
  run_ranks(3, [](ThreadRank& self) {
    Fabric fabric(self, device::open_cpu(), options(self.rank() == 0 ? 2s : 60s));
    trade(fabric);
    trade(fabric);
    if (self.rank() == 0) expect_lost("rank 1, rank 2 did not arrive within 2 s", {1, 2}, fabric);
    self.meet();
    if (self.rank() == 0) return;
    trade(fabric);  // Rank 0 had done its part of this one.
    if (self.rank() == 1) expect_lost("rank 0 gave up waiting for this rank", {0}, fabric);
    if (self.rank() == 2) expect_lost("rank 0 left on losing rank 1", {1}, fabric);
  });
}

TEST(Fabric, AnInterruptEndsTheWaitAndTheGroup) {
  run_ranks(2, [](ThreadRank& self) {
    auto mine = options();
    mine.patience.interrupt = [] { throw std::runtime_error("interrupted"); };
    Fabric fabric(self, device::open_cpu(), mine);
    if (self.rank() == 0) {
      expect_error<std::runtime_error>("interrupted", [&] { trade(fabric); });
      expect_error<PeerLost>("broke off", [&] { fabric.check("later"); });
    }
    self.meet();
  });
}

}  // namespace
}  // namespace tokenferry::fabric
