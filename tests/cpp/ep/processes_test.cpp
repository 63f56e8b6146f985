// Ranks that are processes, and so share device memory through CUDA's IPC.
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "ep/reference.hpp"
#include "support/expect.hpp"

namespace tokenferry::ep {
namespace {

constexpr int kChildSocket = 100;

/// Two ranks: the test, and a child that runs the same test from its start.
class TwoProcesses final : public Collective {
 public:
  TwoProcesses() {
    if (std::getenv("TOKENFERRY_TEST_CHILD") != nullptr) return;  // NOLINT(concurrency-mt-unsafe)
    std::array<int, 2> ends{};
    socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
    socket_ = ends[0];
    const auto& test = *::testing::UnitTest::GetInstance()->current_test_info();
    std::array words{std::string("/proc/self/exe"), std::string("--gtest_brief=1"),
                     concat("--gtest_filter=", test.test_suite_name(), ".", test.name()),
                     std::string("TOKENFERRY_TEST_CHILD=1")};
    std::array<char*, 4> arguments{words[0].data(), words[1].data(), words[2].data()};
    std::array<char*, 2> environment{words[3].data()};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], kChildSocket);
    EXPECT_EQ(
        posix_spawn(&child_, arguments[0], &actions, nullptr, arguments.data(), environment.data()),
        0);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
  }
  TwoProcesses(const TwoProcesses&) = delete;
  TwoProcesses& operator=(const TwoProcesses&) = delete;
  ~TwoProcesses() override { close(socket_); }

  [[nodiscard]] int rank() const override { return child_ != 0 ? 0 : 1; }
  [[nodiscard]] int size() const override { return 2; }

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) override {
    std::ranges::copy(mine, all.subspan(rank() * mine.size()).begin());
    std::byte* theirs = all.subspan((1 - rank()) * mine.size()).data();
    if (send(socket_, mine.data(), mine.size(), MSG_NOSIGNAL) != std::ssize(mine) ||
        recv(socket_, theirs, mine.size(), MSG_WAITALL) != std::ssize(mine)) {
      throw PeerLost("the other process has gone", {1 - rank()});
    }
  }

  /// In the parent: waits for the child, and gives its status.
  [[nodiscard]] int join() const {
    int status = 0;
    if (child_ != 0) waitpid(child_, &status, 0);
    return status;
  }

 private:
  pid_t child_ = 0;
  int socket_ = kChildSocket;
};

Scenario growing(bool fixed) {
  std::mt19937 random(1);
  Scenario scenario{
      {.num_experts = 5, .hidden = 4096, .top_k = 2, .max_tokens = 400, .static_shapes = fixed}, 2};
  for (const int tokens : {3, fixed ? 20 : 400, 7}) {
    scenario.calls.push_back(
        {Tokens(scenario.options, tokens, random), Tokens(scenario.options, 5, random)});
  }
  return scenario;
}

void round_trip(Rig& rig, const Scenario& scenario, std::vector<Tokens>& call, int rank) {
  const Outcome batch = call[rank].dispatch(rig);
  rig->check();
  check_and_run_experts(scenario, call, rank, batch);
  const Tensor y = rig.combine(batch);
  rig->check();
  check_sums(scenario, call[rank], rank, true, y);
}

TEST(GpuProcesses, ExchangeThroughEachOthersMemoryAndThroughTheHosts) {
  const auto ranks = std::make_shared<TwoProcesses>();
  for (const auto& [path, fixed] : {std::pair(Path::gpu_peers, false),
                                    {Path::gpu_peers, true},
                                    {Path::gpu_through_host, true}}) {
    Scenario scenario = growing(fixed);
    Rig rig(path, scenario.options, ranks, {});
    EXPECT_EQ(rig->stats().through_host, path == Path::gpu_through_host);
    for (auto& call : scenario.calls) round_trip(rig, scenario, call, ranks->rank());
  }
  EXPECT_EQ(ranks->join(), 0);
}

TEST(GpuProcesses, AKilledRankReleasesTheOthersKernels) {
  const auto ranks = std::make_shared<TwoProcesses>();
  Scenario scenario = growing(true);
  Rig rig(Path::gpu_peers, scenario.options, ranks, {});
  round_trip(rig, scenario, scenario.calls[0], ranks->rank());
  if (ranks->rank() == 1) raise(SIGKILL);
  const Tensor y = rig.combine(scenario.calls[0][0].dispatch(rig));
  testing::expect_error<PeerLost>("rank 1 has exited", [&] { rig->check(); });
  EXPECT_TRUE(std::isnan(read_element(kBFloat16, y.data, 0)));
  EXPECT_EQ(ranks->join(), SIGKILL);
}

}  // namespace
}  // namespace tokenferry::ep
