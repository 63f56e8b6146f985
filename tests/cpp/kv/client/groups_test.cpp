#include <unistd.h>

#include <filesystem>
#include <thread>

#include "kv/rig.hpp"
#include "support/expect.hpp"

namespace tokenferry::kv {
namespace {

using namespace rig;

/// Five layers of random layouts: a window of four pages, full attention, and a state.
struct GroupedRig {
  static constexpr std::array<std::size_t, 5> kGroupOf{0, 1, 2, 1, 0};
  static constexpr std::int64_t kChunks = 6;
  static constexpr std::int64_t kWindowPages = 4;

  std::mt19937 random;
  std::array<Paged, 5> layers{Paged(random), Paged(random), Paged(random), Paged(random),
                              Paged(random)};
  TestHardware hardware;
  Pages pages;
  KVStoreOptions options{.model = "m",
                         .page_tokens = kPageTokens,
                         .chunk_tokens = kChunkTokens,
                         .capacity = 8 << 20,
                         .groups = {{.layers = {4, 0}, .window = kWindowPages * kPageTokens},
                                    {.layers = {1, 3}},
                                    {.layers = {2}, .state = true}}};
  std::unique_ptr<Store> store;
  Ids tokens = run_of(0, kChunks* kChunkTokens);
  std::array<Ids, 3> from = shuffled();
  std::array<Bytes, 5> saved = image();

  GroupedRig(bool on_gpu, unsigned seed)
      : random(seed), hardware(on_gpu, seed % 2 == 0 ? 1 : 60'000) {
    for (const Paged& layer : layers) pages.push_back({hardware.on_device(layer.view)});
  }

  void reopen() {
    store.reset();
    store = std::make_unique<Store>(pages, options, hardware.get());
  }

  static GroupPageIds lists(const std::array<Ids, 3>& ids) { return {ids.begin(), ids.end()}; }
  void save() const { store->save_groups(tokens, lists(from), {}, {}).wait(); }

  std::array<Ids, 3> shuffled() {
    std::array<Ids, 3> ids;
    for (Ids& own : ids) std::ranges::shuffle(own = run_of(0, kPages), random);
    return ids;
  }

  [[nodiscard]] std::array<Bytes, 5> image() const {
    return {layers[0].memory, layers[1].memory, layers[2].memory, layers[3].memory,
            layers[4].memory};
  }

  /// Scrambles the pages, and returns what a load from page `begin` to `end` should make of them.
  std::array<Bytes, 5> expect_load(const std::array<Ids, 3>& to, std::int64_t begin,
                                   std::int64_t end) {
    for (Paged& layer : layers) layer.scramble(random);
    auto expected = image();
    const std::array first{std::max(begin, end - kWindowPages), begin, end - 1};
    for (std::size_t layer = 0; layer < layers.size(); ++layer) {
      const std::size_t group = kGroupOf[layer];
      for (auto i = first[group]; i < end; ++i)
        layers[layer].copy_page(saved[layer], from[group][i], expected[layer], to[group][i]);
    }
    return expected;
  }
};

class EachGroupedMover : public ::testing::TestWithParam<bool> {};

TEST_P(EachGroupedMover, RestoresAnyStopLayerByLayerAndTouchesNothingElse) {
  for (unsigned seed = 0; seed < (GetParam() ? 2U : 12U); ++seed) {
    GroupedRig rig(GetParam(), seed);
    const stand_in::Gpu* gpu = rig.hardware.gpu();
    rig.reopen();
    rig.save();
    const Hit hit = rig.store->lookup(rig.tokens, {});
    ASSERT_EQ(std::ssize(hit.stops()), GroupedRig::kChunks);
    for (int round = 0; round < 3; ++round) {
      const auto to = rig.shuffled();
      const std::int64_t end = hit.stops()[rig.random() % GroupedRig::kChunks] / kPageTokens;
      const std::int64_t begin = std::array<std::int64_t, 3>{0, end - 2, end}[round];
      const auto expected = rig.expect_load(to, begin, end);
      const Transfer load = rig.store->load_groups(hit, GroupedRig::lists(to),
                                                   {begin * kPageTokens, end * kPageTokens});
      const Stream stream = gpu != nullptr ? gpu->new_stream() : Stream{};
      for (std::size_t layer = 0; layer < expected.size(); ++layer) {
        load.wait_layer(static_cast<std::int64_t>(layer), stream);
        if (gpu != nullptr) gpu->synchronize(stream);
        EXPECT_TRUE(rig.layers[layer].memory == expected[layer]) << seed << ", " << layer;
      }
      load.wait();
      ASSERT_TRUE(rig.image() == expected) << "seed " << seed << ", round " << round;
    }
  }
}

TEST_P(EachGroupedMover, RestoresFromTheDiskThroughAPoolOfOneChunk) {
  const auto folder =
      std::filesystem::temp_directory_path() / concat("tokenferry-groups-", getpid());
  GroupedRig rig(GetParam(), 3);
  rig.options.seal = false;
  rig.options.disk = folder;
  rig.options.capacity = Layout("test", rig.pages, kChunkPages, true).largest_chunk;
  rig.reopen();
  rig.save();
  rig.reopen();
  for (const std::int64_t chunks : {5, 6}) {
    const auto to = rig.shuffled();
    const auto expected = rig.expect_load(to, 0, chunks * kChunkPages);
    const Hit hit = rig.store->lookup(rig.tokens, {});
    rig.store->load_groups(hit, GroupedRig::lists(to), {.stop = chunks * kChunkTokens}).wait();
    EXPECT_TRUE(rig.image() == expected);
  }
  rig.store.reset();
  std::filesystem::remove_all(folder);
}

TEST_P(EachGroupedMover, DamageNamesItsGroupAndCostsOnlyItsStop) {
  GroupedRig rig(GetParam(), 1);
  rig.reopen();
  rig.save();
  // The last stop's state is written last.
  const std::int64_t size = Layout("test", {rig.pages[2]}, 1, false).largest_chunk;
  for (std::int64_t back = 1; back <= std::min<std::int64_t>(size, 16); ++back)
    *rig.hardware.pool().at(rig.store->stats().stored_bytes - back) ^= std::byte{1};
  const auto error = testing::expect_error<IntegrityError>("1 chunks", [&] {
    rig.store->load_groups(rig.store->lookup(rig.tokens, {}), GroupedRig::lists(rig.from), {})
        .wait();
  });
  const std::vector<Ids> bad{{}, {}, {rig.from[2][(GroupedRig::kChunks * kChunkPages) - 1]}};
  EXPECT_TRUE(error && error->group_pages() == bad);
  const Hit hit = rig.store->lookup(rig.tokens, {});
  EXPECT_EQ(hit.tokens(), (GroupedRig::kChunks - 1) * kChunkTokens);
  EXPECT_EQ(hit.shared_tokens(), GroupedRig::kChunks * kChunkTokens);
}

TEST_P(EachGroupedMover, GroupsShareTheStagingMemory) {
  GroupedRig rig(GetParam(), 1);
  rig.reopen();
  const std::int64_t grouped = rig.store->stats().staging_bytes;
  rig.options.groups.clear();
  rig.reopen();
  EXPECT_LE(grouped, rig.store->stats().staging_bytes * 3 / 2);
}

INSTANTIATE_TEST_SUITE_P(Movers, EachGroupedMover, ::testing::Bool(), mover_name);

TEST(Groups, ThreadsSaveLoadAndEvictAtOnce) {
  GroupedRig rig(false, 5);
  rig.options.capacity = 12 * Layout("test", rig.pages, kChunkPages, true).largest_chunk;
  rig.reopen();
  const Ids source = run_of(0, kPages / 2);
  const Ids target = run_of(kPages / 2, kPages / 2);
  rig.from = {source, source, source};
  const std::array to{target, target, target};
  const auto prompt = [](int number) { return run_of(number % 5, 6 * kChunkTokens); };
  rig.store->save_groups(prompt(0), GroupedRig::lists(rig.from), {}, {}).wait();
  const std::jthread saver([&] {
    for (int round = 0; round < 60; ++round)
      rig.store->save_groups(prompt(round), GroupedRig::lists(rig.from), {}, {}).wait();
  });
  for (int round = 0; round < 60; ++round) {
    const Hit hit = rig.store->lookup(prompt(round), {});
    rig.store->load_groups(hit, GroupedRig::lists(to), {}).wait();
    if (hit.tokens() == 0) continue;
    const std::int64_t last = (hit.tokens() / kPageTokens) - 1;
    Bytes expected = rig.layers[2].memory;
    rig.layers[2].copy_page(rig.saved[2], source[last], expected, target[last]);
    ASSERT_TRUE(rig.layers[2].memory == expected);
  }
}

}  // namespace
}  // namespace tokenferry::kv
