#include "support/ucx.hpp"

#include <gtest/gtest.h>

#include <cstdlib>
#include <thread>

#include "ep/engine.hpp"
#include "fabric/network/network.hpp"
#include "fabric/network/ucx/bootstrap.hpp"
#include "fabric/network/ucx/devices.hpp"
#include "support/expect.hpp"
#include "support/thread_ranks.hpp"

namespace tokenferry::fabric::ucx {
namespace {

using namespace std::chrono_literals;
using testing::expect_error;
using testing::run_ranks;
using testing::ThreadRank;

TEST(UcxDevices, TheInterfaceIsTheOneThatTheJobUses) {
  std::vector<Interface> up{{"lo", true}, {"docker0"}, {"eth0"}, {"eth1"}, {"ib0", false, true}};
  const auto chosen = [&](const char* gloo, const char* nccl) {
    return choose_interface(up, gloo, nccl).name;
  };
  EXPECT_EQ(chosen("eth1,eth0", "ib"), "eth1");
  EXPECT_EQ(chosen("", "bond,eth"), "eth0");
  EXPECT_EQ(chosen("", "=eth1"), "eth1");
  EXPECT_EQ(chosen("", "^docker"), "eth0");
  EXPECT_EQ(chosen("", "^=docker0,eth0"), "eth1");
  EXPECT_EQ(chosen("", ""), "ib0");
  expect_error<Error>("GLOO_SOCKET_IFNAME must name", [&] { chosen("eth", ""); });
  expect_error<Error>("NCCL_SOCKET_IFNAME must match", [&] { chosen("", "=eth"); });
  up.pop_back();
  EXPECT_EQ(chosen("", ""), "lo");
}

TEST(UcxDevices, FindsEachRdmaDeviceOnce) {
  const std::string info =
      "#     component 0  :  self\n"
      "#            md 2  :  component 4  mlx5_0 \n"
      "#      resource 1  :  md 1  dev 1  flags -- tcp/eth0\n"
      "#      resource 2  :  md 2  dev 2  flags -- rc_verbs/mlx5_0:1\n"
      "#      resource 3  :  md 2  dev 2  flags -- dc_mlx5/mlx5_0:1\n"
      "#      resource 4  :  md 3  dev 3  flags -- srd/rdmap0s6:1\n"
      "#      resource 5  :  md 4  dev 4  flags -- cuda_copy/cuda\n";
  EXPECT_EQ(rdma_devices_in(info), (std::vector<std::string>{"mlx5_0:1", "rdmap0s6:1"}));
}

class Ucx : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!over_ucx_.problem.empty()) GTEST_SKIP() << over_ucx_.problem;
    unsetenv("TOKENFERRY_TRANSPORT");  // NOLINT(concurrency-mt-unsafe): no rank runs yet.
  }

  static std::shared_ptr<Link> connect(ThreadRank& self, Use use = Use::if_present,
                                       const char* needed_by = nullptr, Seconds timeout = 60s) {
    return bootstrap(self, {"ExpertGroup", use, "", false, timeout, {}, needed_by});
  }

  static void gather_ranks(Link& link) {
    const int mine = link.rank();
    std::vector<int> all(link.size());
    link.all_gather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)));
    for (int rank = 0; rank < link.size(); ++rank) EXPECT_EQ(all[rank], rank);
  }

 private:
  testing::OverUcx over_ucx_;
};

TEST_F(Ucx, AllRanksDoWithoutItIfOneDoes) {
  run_ranks(3, [](ThreadRank& self) {
    const Use use = self.rank() == 1 ? Use::never : Use::if_present;
    EXPECT_EQ(connect(self, use), nullptr);
    expect_error<InvalidArgument>("this needs UCX on every rank, but on rank 1",
                                  [&] { connect(self, use, "this"); });
  });
}

TEST_F(Ucx, RanksThatLeaveOnALossPassOnWhoWasLost) {
  run_ranks(3, [](ThreadRank& self) {
    const auto link = connect(self, Use::if_present, nullptr, self.rank() == 0 ? 2s : 60s);
    gather_ranks(*link);
    // Rank 0 waits for rank 2, which sends nothing, and the others for rank 0.
    std::byte byte{};
    const Part awaited{self.rank() == 0 ? 2 : 0, {&byte, 1}};
    link->start_all_to_all({}, {&awaited, 1}, {});
    const auto lost = expect_error<PeerLost>(self.rank() == 0 ? "did not answer" : "exited or left",
                                             [&] { link->finish_all_to_all(); });
    EXPECT_TRUE(lost && lost->ranks() == std::vector{self.rank() == 2 ? 0 : 2});
    if (self.rank() == 0) link->disconnect();
    self.meet();
  });
}

TEST_F(Ucx, AnotherThreadCanCancelAWait) {
  run_ranks(2, [](ThreadRank& self) {
    const auto link = connect(self);
    gather_ranks(*link);
    if (self.rank() == 0) {
      const std::jthread other([&] { link->cancel(); });
      expect_error<PeerLost>("closed the group", [&] { gather_ranks(*link); });
      link->disconnect();
    }
    self.meet();
  });
}

TEST_F(Ucx, RefusesAMessageThatIsLongerThanItsPlace) {
  run_ranks(2, [](ThreadRank& self) {
    const auto link = connect(self);
    std::vector<std::byte> bytes(self.rank() == 0 ? 100 : 99);
    const std::vector<Part> part{{1 - self.rank(), bytes}};
    if (self.rank() == 0) {
      link->start_all_to_all(part, {}, {});
      link->finish_all_to_all();
    } else {
      link->start_all_to_all({}, part, {});
      expect_error<IntegrityError>("from rank 0 must fit", [&] { link->finish_all_to_all(); });
    }
    link->disconnect();
  });
}

TEST_F(Ucx, CarriesAGroupWhoseCollectiveOnlyGathers) {
  run_ranks(2, [](ThreadRank& self) {
    // As `ExpertGroup` does with a reference to a collective.
    ep::Engine engine(
        {.num_experts = 2, .hidden = 3, .top_k = 1, .max_tokens = 1, .dtype = kFloat32},
        self.shared(), {.host_name = concat(self.rank()), .borrowed = true});
    std::array x{1.0F, 2.0F, static_cast<float>(self.rank())};
    std::int32_t id = 1 - self.rank();
    float weight = 1;
    const auto batch =
        engine.finish(engine.dispatch({TensorView::contiguous(x.data(), kFloat32, {1, 3}, {}),
                                       TensorView::contiguous(&id, kInt32, {1, 1}, {}),
                                       TensorView::contiguous(&weight, kFloat32, {1, 1}, {})},
                                      {}),
                      {});
    EXPECT_EQ(static_cast<const float*>(batch.planes[0].data)[2], id);
    EXPECT_EQ(self.started, 0);
  });
}

}  // namespace
}  // namespace tokenferry::fabric::ucx
