#include "kv/cache/server/server.hpp"

#include "kv/cache/tiers/disk.hpp"
#include "kv/rig.hpp"
#include "support/cache_requests.hpp"
#include "support/expect.hpp"
#include "support/folder.hpp"

namespace tokenferry::kv::rig {
namespace {

TEST(CacheServer, NoRequestsHarmIt) {
  std::int64_t refused = 0;
  std::int64_t read_chunks = 0;
  for (unsigned seed = 0; seed < 8; ++seed) {
    std::mt19937 random(seed);
    Message script(8000);
    std::ranges::generate(script, [&] { return static_cast<std::byte>(random()); });
    const testing::Folder folder;
    CacheOptions options;
    if (seed % 4 == 0) {
      const DiskOptions disk{folder.path(), Catalog::kServer, 256 << 10, 1, kDiskBlock};
      options.tiers.emplace_back(std::bind_front(open_disk, disk, [](const std::string&) {}));
    }
    testing::CacheRequests requests(script, options);
    requests.run();
    refused += requests.refused;
    read_chunks += requests.read_chunks;
  }
  EXPECT_GT(refused, 100);
  EXPECT_GT(read_chunks, 20);
}

/// One session, without a socket.
class OneSession : public ::testing::Test {
 protected:
  static constexpr std::int64_t kCapacity = 64 << 10;

  template <class Call>
  Call::Reply ask(const Call& call, const std::vector<LeaseId>& released = {}) {
    const auto reply = session_.answer(protocol::encode_request(released, call)).reply;
    return protocol::decode_reply<typename Call::Reply>(Decoder(reply));
  }
  template <class Call>
  void expect_refusal(const std::string& words, const Call& call) {
    testing::expect_error<protocol::Refused>(words, [&] { ask(call); });
  }
  static protocol::Chunks chunks(std::size_t count, int tenant = 0) {
    protocol::Chunks made{std::vector<Key>(count),
                          {{{{{64, 1024}, {64, 1024}}, 128, 2048}}},
                          concat(1'000'000'000'000'000 + tenant)};
    for (std::size_t i = 0; i < count; ++i) made.keys[i].fill(static_cast<std::byte>(i));
    return made;
  }

  std::unique_ptr<OwnCache> cache_ = open_cache({.capacity = kCapacity, .timeout = 60s});
  Labels labels_{std::nullopt, [this] { return cache_->inventory(); }, {}};
  Served served_{*cache_, labels_, kCapacity, kCapacity, 60s};
  Session session_{served_, {.model = "m", .largest_chunk = 2048}};
};

TEST_F(OneSession, RefusesEachWrongValue) {
  using namespace protocol;
  ask(OpenWrite{1, chunks(2)});
  expect_refusal("exists", OpenWrite{1, chunks(2)});
  expect_refusal("unknown", Next{2, 0});
  expect_refusal("only a write's step", Allocate{1, 0, {64}});
  ask(Next{1, 0});
  expect_refusal("first chunk", Allocate{1, 1, {64, 64}});
  for (const std::uint32_t bytes : {0, 48, 72, 1040})
    expect_refusal("no record of", Allocate{1, 0, {bytes}});
  expect_refusal("new end", Shrink{1, 3});
  ask(Allocate{1, 0, {64, 64}});
  expect_refusal("all of its 2 layers", Next{1, 0});
  ask(Allocate{1, 0, {64, 64}});
  expect_refusal("layer 2 has no record", Allocate{1, 0, {64}});
  ask(Next{1, 0});
  expect_refusal("last step", Next{1, 0});
  EXPECT_EQ(ask(Finish{1, {}}).added, 2);

  EXPECT_EQ(ask(LookUp{2, chunks(3)}).held, 2);
  expect_refusal("a read's or a write's", Next{2, 0});
  expect_refusal("a read's end", OpenRead{3, 2, 0, 0, 3});
  expect_refusal("series", OpenRead{3, 2, 1, 0, 2});
  ask(OpenRead{3, 2, 0, 0, 2});
  expect_refusal("no lookup", OpenRead{4, 3, 0, 0, 2});
  expect_refusal("the layer", Arrived{3, 2, 0});
  expect_refusal("failed", Finish{3, {1, 0}});
  expect_refusal("failed", Finish{3, {2}});

  auto swapped = chunks(2);
  std::swap(swapped.keys[0], swapped.keys[1]);
  EXPECT_EQ(ask(LookUp{4, swapped}).held, 0);
  swapped.tenant = "acme";
  expect_refusal("pseudonym", LookUp{5, swapped});
}

TEST_F(OneSession, RefusesWrongPinsAndDrops) {
  using namespace protocol;
  for (const std::int64_t time :
       {INT64_MIN, std::int64_t{0}, std::int64_t{3'600'000'001}, INT64_MAX})
    expect_refusal("seconds", Pin{chunks(2), time});
  expect_refusal("number of chunks", Pin{chunks(kMostChunks + 1), 1});
  for (const char* tenant : {"", "acme", "10000000000000000", "100000000000000G"})
    expect_refusal("pseudonym", Drop{tenant});
  EXPECT_EQ(ask(Pin{chunks(2), 3'600'000'000}), 0);

  ask(LookUp{1, chunks(2)});
  const std::int64_t begun = wall_time();
  EXPECT_EQ(ask(Drop{chunks(0).tenant}).at("pool").failure, "");
  expect_refusal("dropped", OpenRead{2, 1, 0, 0, 0});
  expect_refusal("drop", OpenWrite{2, chunks(2), begun});
  ask(OpenWrite{2, chunks(2, 1), begun});
  ask(OpenWrite{3, chunks(2), wall_time()});
}

TEST_F(OneSession, BoundsWhatAClientHolds) {
  using namespace protocol;
  ask(OpenWrite{0, chunks(100)});
  ask(Next{0, 0});
  EXPECT_EQ(std::ssize(ask(Allocate{0, 0, std::vector<std::uint32_t>(100, 1024)})) * 1024,
            kCapacity / 2);
  expect_refusal("number of chunks", LookUp{1, chunks(kMostChunks + 1)});
  auto many = chunks(1024);
  many.series[0].reach = 1;
  many.series.resize(2048, many.series[0]);
  ask(LookUp{1, many});
  expect_refusal("release some hits", LookUp{2, many});
  ask(LookUp{2, many}, {1});
}

TEST_F(OneSession, KeepsOnlyTheRoomOfARevokedWrite) {
  using namespace protocol;
  ask(OpenWrite{1, chunks(2)});
  ask(Next{1, 0});
  for (int layer = 0; layer < 2; ++layer) ask(Allocate{1, 0, {64, 64}});
  ask(Next{1, 0});
  ask(Finish{1, {}});
  ask(OpenWrite{2, chunks(3)});
  ask(Next{2, 0});
  ask(Allocate{2, 2, {1024}});
  EXPECT_EQ(cache_->stats().pool.leased, 2);
  EXPECT_EQ(session_.revoke(), 1);
  EXPECT_EQ(session_.revoke(), 0);
  expect_refusal("did not answer", Allocate{2, 2, {1024}});
  expect_refusal("did not answer", Finish{2, {}});
  EXPECT_EQ(cache_->stats().pool.leased, 0);
  EXPECT_EQ(served_.reserved_bytes, 1024);
  ask(Ping{}, {2});
  EXPECT_EQ(served_.reserved_bytes, 0);
}

TEST_F(OneSession, ForgetsTheLabelsOfTenantsWithoutChunks) {
  const std::weak_ptr idle = labels_.take("m", chunks(0, 1));
  const auto held = labels_.take("m", chunks(0, 2));
  for (int tenant = 3; tenant < 2000; ++tenant) labels_.take("m", chunks(0, tenant));
  EXPECT_TRUE(idle.expired());
  EXPECT_EQ(labels_.take("m", chunks(0, 2)), held);
}

/// A busy machine may stall a server for seconds.
class WithServer : public ::testing::Test {
 protected:
  // NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs.
  void SetUp() override { setenv("TOKENFERRY_TEST_CACHE_SILENCE", "60", 1); }
  void TearDown() override { unsetenv("TOKENFERRY_TEST_CACHE_SILENCE"); }
  // NOLINTEND(concurrency-mt-unsafe)
};

TEST_F(WithServer, GpuSaveThatTimesOutKeepsItsWriteUntilTheDeviceIsDone) {
  const testing::Folder folder;
  Rig kv(true, 0, 8);
  kv.options.cache = folder.path() / "socket";
  const Server server({.socket = folder.path() / "socket", .capacity = 2 * kv.options.capacity});
  kv.reopen();
  const Ids pages = kv.shuffled_pages();
  kv.store->save(run_of(1, kChunkTokens), pages, {}, {}).wait();
  kv.options.timeout = 100ms;
  kv.reopen();
  kv.gpu->stall(true);
  auto save = kv.store->save(run_of(1, 2 * kChunkTokens), pages, {}, {});
  const Deadline deadline(60s);
  // The caller's own wait times out first.
  for (std::string failure; failure.find("did not finish its work") == std::string::npos;) {
    const auto error = testing::expect_error<Error>("", [&] { save.wait(); });
    if (error) failure = error->what();
    ASSERT_FALSE(deadline.passed());
  }
  EXPECT_EQ(kv.store->stats().leased_chunks, 1);
  kv.gpu->stall(false);
  for (; kv.store->stats().leased_chunks > 0; std::this_thread::sleep_for(5ms))
    ASSERT_FALSE(deadline.passed());
  kv.store.reset();
}

// NOLINTNEXTLINE(misc-multiple-inheritance): GoogleTest's way to add a parameter to a fixture.
class EachServedMover : public WithServer, public ::testing::WithParamInterface<bool> {};

TEST_P(EachServedMover, JoinsOneServerAfterAnother) {
  const testing::Folder folder;
  Rig kv(GetParam(), 0, 8);
  const ServerOptions options{.socket = folder.path() / "socket",
                              .capacity = 2 * kv.options.capacity,
                              .disk = folder.path() / "disk"};
  std::optional<Server> server(std::in_place, options);
  kv.options.cache = options.socket;
  kv.options.log = [](const std::string&) {};
  kv.reopen();
  const Ids tokens = run_of(1, 3 * kChunkTokens);
  const Ids from = kv.shuffled_pages();
  const auto saved = kv.image();
  kv.store->save(tokens, from, {}, {}).wait();
  const auto restore = [&] {
    kv.scramble();
    const Ids to = kv.shuffled_pages();
    const auto expected = kv.after_load(saved, from, to, 0, 3 * kChunkPages);
    kv.store->load(kv.store->lookup(tokens, {}), to, {}).wait();
    EXPECT_EQ(kv.image(), expected);
  };
  restore();

  const Hit hit = kv.store->lookup(tokens, {});
  EXPECT_TRUE(server->close());
  server.reset();
  auto zeros = kv.image();
  for (Bytes& bytes : zeros) std::ranges::fill(bytes, std::byte{0});
  const auto zeroed = kv.after_load(zeros, from, from, 0, 3 * kChunkPages);
  EXPECT_THROW(kv.store->load(hit, from, {}).wait(), IntegrityError);
  EXPECT_EQ(kv.image(), zeroed);
  kv.store->save(run_of(2, kChunkTokens), from, {}, {}).wait();
  EXPECT_FALSE(kv.store->flush());

  server.emplace(options);
  for (const Deadline deadline(60s); kv.found(tokens) == 0; std::this_thread::sleep_for(5ms))
    ASSERT_FALSE(deadline.passed());
  restore();
}

INSTANTIATE_TEST_SUITE_P(Movers, EachServedMover, ::testing::Bool(), mover_name);

}  // namespace
}  // namespace tokenferry::kv::rig
