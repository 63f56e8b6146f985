#include "fabric/fabric.hpp"

#include <algorithm>
#include <stdexcept>

#include "support/expect.hpp"
#include "support/thread_ranks.hpp"

namespace tokenferry::fabric {
namespace {

using namespace std::chrono_literals;
using testing::expect_error;
using testing::run_ranks;
using testing::ThreadRank;

HandshakeOptions options() { return {"test", {{"size", "1"}}, Mailboxes::box_bytes(256), 60s}; }

Fabric join(ThreadRank& self, WaitPolicy wait_policy = {60s, {}}) {
  const auto backend = device::open_cpu();
  return {handshake(self, *backend, options()), self.rank(), backend, 256, std::move(wait_policy)};
}

void barrier(Fabric& fabric) {
  try {
    fabric.gather("exchange", {}, {});
  } catch (...) {
    fabric.end_on_failure("exchange");
    throw;
  }
}

void expect_lost(const std::string& words, const std::vector<int>& ranks, Fabric& fabric) {
  const auto lost = expect_error<PeerLost>(words, [&] { barrier(fabric); });
  EXPECT_EQ(lost ? lost->ranks() : std::vector<int>(), ranks);
}

TEST(Fabric, EveryRankReadsEveryMessageAndWindow) {
  run_ranks(3, [](ThreadRank& self) {
    Fabric fabric = join(self);
    const Windows windows = fabric.share("exchange", fabric.kind(), 300);
    const auto mark = [](int round, int rank) {
      return static_cast<std::byte>((round * 3) + rank);
    };
    for (int round = 0; round < 300; ++round) {
      const std::byte mine = windows[self.rank()]->data()[round] = mark(round, self.rank());
      std::array<std::byte, 3> all{};
      fabric.gather("exchange", {&mine, 1}, all);
      for (int rank = 0; rank < 3; ++rank) {
        ASSERT_EQ(all[rank], mark(round, rank));
        ASSERT_EQ(windows[rank]->data()[round], mark(round, rank));
      }
    }
  });
}

TEST(GpuFabric, UsesHostMemoryUnlessEveryRankReachesEveryOther) {
  for (const int without : {-1, 1}) {
    run_ranks(3, [&](ThreadRank& self) {
      stand_in::Gpu(self.rank()).allow_peer_access(self.rank() != without);
      const auto gpu = device::open_cuda(self.rank());
      EXPECT_EQ(handshake(self, *gpu, options()).data_kind,
                without < 0 ? Window::Kind::device : Window::Kind::host);
      auto sealed = options();
      sealed.sealed = true;
      EXPECT_EQ(handshake(self, *gpu, sealed).hosts.count(), without < 0 ? 1 : 3);
    });
  }
}

TEST(Fabric, SaysWhichSettingDiffers) {
  run_ranks(3, [](ThreadRank& self) {
    auto mine = options();
    mine.settings.emplace_back("hidden", self.rank() == 2 ? "8" : "4");
    expect_error<InvalidArgument>("rank 0 has hidden=4 and rank 2 has hidden=8",
                                  [&] { handshake(self, *device::open_cpu(), mine); });
  });
}

TEST(Fabric, NamesARankThatLeft) {
  run_ranks(3, [](ThreadRank& self) {
    Fabric fabric = join(self);
    barrier(fabric);
    if (self.rank() == 1) return;
    expect_lost("rank 1 left the group", {1}, fabric);
    expect_error<PeerLost>("the group has ended", [&] { fabric.check("later"); });
  });
}

TEST(Fabric, NamesTheRanksThatAreLateAndTellsThemAfterwards) {
  run_ranks(3, [](ThreadRank& self) {
    Fabric fabric = join(self, {self.rank() == 0 ? 2s : 60s, {}});
    barrier(fabric);
    barrier(fabric);
    if (self.rank() == 0) expect_lost("rank 1, rank 2 did not arrive within 2 s", {1, 2}, fabric);
    self.meet();
    if (self.rank() == 0) return;
    barrier(fabric);  // Rank 0 had done its part of this one.
    if (self.rank() == 1) expect_lost("rank 0 gave up waiting for this rank", {0}, fabric);
    if (self.rank() == 2) expect_lost("rank 0 left on losing rank 1", {1}, fabric);
  });
}

TEST(Fabric, AnInterruptEndsTheWaitAndTheGroup) {
  run_ranks(2, [](ThreadRank& self) {
    Fabric fabric = join(self, {60s, [] { throw std::runtime_error("interrupted"); }});
    if (self.rank() == 0) {
      expect_error<std::runtime_error>("interrupted", [&] { barrier(fabric); });
      expect_error<PeerLost>("broke off", [&] { fabric.check("later"); });
    }
    self.meet();
  });
}

}  // namespace
}  // namespace tokenferry::fabric
