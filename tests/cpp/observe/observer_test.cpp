#include "observe/observer.hpp"

#include <random>

#include "kv/rig.hpp"
#include "observe/audit_verify.hpp"
#include "observe/hooks.hpp"
#include "stand_in/stand_in.hpp"
#include "support/folder.hpp"

namespace tokenferry::observe {
namespace {

using namespace std::chrono_literals;

Time at(double seconds) { return Time(std::chrono::round<Clock::duration>(Seconds(seconds))); }

/// Four requests a second of sizes that vary widely, `times` as many from `first` to `end`.
std::vector<double> spikes(double first, double end, int times, double idle_from = 1e9) {
  std::mt19937 random(3);
  std::lognormal_distribution<double> bytes(18, 1);
  Detector detector;
  std::vector<double> alerts;
  for (int tick = 0; tick < 4 * 7200; ++tick) {
    const double now = tick / 4.0;
    if (now > idle_from && now < idle_from + 4000) continue;
    for (int i = 0; i < (now >= first && now < end ? times : 1); ++i)
      detector.volume("tenant", true, at(now), bytes(random));
    detector.volume("steady", true, at(now), 1e9);
    if (!detector.raised().empty()) alerts.push_back(now);
  }
  return alerts;
}

TEST(Detector, CatchesASpikeOnceAndTakesNoPauseForOne) {
  EXPECT_TRUE(spikes(0, 0, 1).empty());
  EXPECT_TRUE(spikes(0, 0, 1, 1000).empty());
  for (const double end : {1060.0, 7200.0}) {
    const auto alerts = spikes(1000, end, 10);
    ASSERT_EQ(alerts.size(), 1U);
    EXPECT_NEAR(alerts[0], 1015, 15);
  }
  // However its onset falls into the steps.
  for (int first = 1001; first < 1005; ++first) EXPECT_EQ(spikes(first, 1060, 10).size(), 1U);
}

TEST(Detector, FurtherTenantsShareOneHistory) {
  Detector detector;
  for (int i = 0; i < 20'000; ++i) detector.volume(concat(i), true, at(i / 50.0), 1e6);
  EXPECT_TRUE(detector.raised().empty());
  detector.volume("new", true, at(400), 1e10);
  EXPECT_EQ(detector.raised().at(0).subject, "(others)");
}

TEST(Detector, ALinkIsSlowAgainstTransfersOfItsOwnSizeAndOnlyIfItStaysSo) {
  Detector detector;
  auto run = [&, now = 0.0](int count, std::int64_t bytes, double rate) mutable {
    for (int i = 0; i < count; ++i)
      detector.rate("network", at(now += 0.1), bytes, Seconds(static_cast<double>(bytes) / rate));
    return detector.raised().size();
  };
  EXPECT_EQ(run(100, 1 << 28, 10e9), 0U);
  EXPECT_EQ(run(100, 1 << 21, 1e9), 0U);
  EXPECT_EQ(run(10, 1 << 28, 1e9) + run(1, 1 << 28, 10e9) + run(10, 1 << 28, 1e9), 0U);
  EXPECT_EQ(run(100, 1 << 28, 4e9), 1U);
}

TEST(Detector, AStragglerIsTheOneRankThatIsAlwaysLate) {
  for (const bool same : {false, true}) {
    Detector detector;
    for (int call = 0; call < 400; ++call) {
      std::vector<Seconds> waits(4, 40ms);
      waits[same ? 2 : call % 4] = 0s;
      detector.waits("g", at(call * 0.05), waits);
    }
    const auto alerts = detector.raised();
    ASSERT_EQ(alerts.size(), same ? 1U : 0U);
    EXPECT_TRUE(!same || alerts[0].subject == "rank 2 of group g");
  }
}

TEST(Detector, FailuresAlertOnlyWhenTheyRepeatSoon) {
  Detector detector;
  for (const double time : {0, 200, 400, 600, 601}) {
    EXPECT_TRUE(detector.raised().empty());
    detector.failure("integrity", at(time));
  }
  EXPECT_EQ(detector.raised().at(0).kind, "integrity");
}

TEST(GpuObserver, ASpanHasTheDevicesTimeAndNotTheHosts) {
  const testing::Folder folder;
  const auto gpu = device::open_cuda(0);
  const Stream stream = stand_in::Gpu().new_stream();
  Observer observer({.trace = folder.path() / "t.json"});
  const Moment begin = now(*gpu, stream);
  stand_in::Gpu().enqueue(stream, [] { std::this_thread::sleep_for(50ms); });
  const Moment end = now(*gpu, stream);
  post({Wait{"load", {begin, end}}, gpu});
  observer.stop();
  EXPECT_GE(observer.tallies().all().at({"exposed_seconds", "load"}), 0.05);
}

TEST(GpuObserver, ThreadsPostWhileObserversComeAndGo) {
  const testing::Folder folder;
  kv::rig::Rig rig(true, 2, 8);
  const auto tokens = kv::rig::run_of(0, kv::rig::kChunkTokens);
  rig.store->save(tokens, kv::rig::run_of(0, 3), {}, {}).wait();
  const auto work = [&](const std::stop_token& stop, int first) {
    while (!stop.stop_requested()) {
      const auto load =
          rig.store->load(rig.store->lookup(tokens, {}), kv::rig::run_of(first, 3), {});
      load.wait_layer(0);
      load.wait();
    }
  };
  const std::array threads{std::jthread(work, 3), std::jthread(work, 6)};
  const AuditOptions audit{folder.path() / "a.log", TF_TEST_DATA "/keys-v1.txt", true, 4096};
  for (int round = 0; round < 3; ++round) {
    const Observer observer({.trace = folder.path() / "t.json", .audit = audit});
    while (!observer.tallies().all().contains({"calls", "load"})) std::this_thread::sleep_for(10ms);
  }
  const auto verdict = verify_audit(audit.path, AuditKeys("test", audit.key_file));
  EXPECT_GT(verdict.entries, 6);
  EXPECT_TRUE(verdict.findings.empty());
}

}  // namespace
}  // namespace tokenferry::observe
