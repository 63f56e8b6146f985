#include "kv/cache/cache.hpp"

#include <cstring>

#include "kv/cache/tiers/tier.hpp"
#include "support/expect.hpp"

// The cache through its interface alone: no device, key ring or layout takes part.
namespace tokenferry::kv {
namespace {

constexpr Seconds kLongWait{60};

/// Chunks of `layers` records, each of `bytes`. Sequences with one `name` share their prefix.
std::shared_ptr<const Prompt> sequence_of(int name, int chunks, int layers, std::int64_t bytes) {
  Prompt prompt;
  prompt.keys.resize(chunks);
  ChunkFormat& format = prompt.series.emplace_back().format;
  format.records.resize(layers, {bytes, bytes});
  format.smallest = format.largest = layers * bytes;
  for (int i = 0; i < chunks; ++i)
    prompt.keys[i] = {static_cast<std::byte>(name), static_cast<std::byte>(i)};
  return std::make_shared<const Prompt>(std::move(prompt));
}

std::vector<std::byte> record_of(const Prompt& prompt, std::int64_t chunk, std::size_t layer) {
  const auto name = static_cast<std::size_t>(prompt.keys[chunk][0]);
  return {static_cast<std::size_t>(prompt.series[0].format.records[layer].most),
          static_cast<std::byte>((name * 64) + (chunk * 4) + layer)};
}

Step next_step(Cache& cache, const LeaseHandle& lease) {
  const auto step = cache.next(*lease, kLongWait);
  EXPECT_TRUE(step);
  return step.value_or(Step{});
}

/// Returns the chunks that the pool gained.
std::int64_t write_all(OwnCache& cache, const std::shared_ptr<const Prompt>& sequence) {
  const LeaseHandle lease = cache.open_write(sequence, {});
  for (Step step = next_step(cache, lease); step.kind != Step::Kind::end;
       step = next_step(cache, lease)) {
    for (auto chunk = step.first; chunk < step.end; ++chunk) {
      for (std::size_t layer = 0; layer < sequence->series[0].format.records.size(); ++layer) {
        const auto record = record_of(*sequence, chunk, layer);
        const auto bytes = static_cast<std::uint32_t>(record.size());
        const Extent room = cache.allocate(*lease, chunk, {&bytes, 1}).at(0);
        std::memcpy(cache.memory()->data() + room.offset, record.data(), bytes);
      }
    }
  }
  return cache.finish(*lease, {}).added;
}

/// Checks every record of the hit, and returns the number of its chunks.
std::int64_t read_all(OwnCache& cache, const std::shared_ptr<const Prompt>& sequence) {
  const Cache::Prefix prefix = cache.lookup(sequence);
  const LeaseHandle lease = cache.open_read(*prefix.lease, 0, 0, prefix.held);
  std::int64_t chunks = 0;
  for (Step step = next_step(cache, lease); step.kind != Step::Kind::end;
       step = next_step(cache, lease)) {
    for (std::size_t layer = 0; layer < sequence->series[0].format.records.size(); ++layer) {
      EXPECT_TRUE(cache.arrived(*lease, layer, kLongWait));
      for (auto chunk = step.first; chunk < step.end; ++chunk) {
        const auto [offset, bytes] = step.records[chunk - step.first][layer];
        const std::byte* start = cache.memory()->data() + offset;
        EXPECT_EQ(std::vector(start, start + bytes), record_of(*sequence, chunk, layer));
      }
    }
    chunks += step.end - step.first;
  }
  cache.finish(*lease, {});
  return chunks;
}

/// All that a further tier takes. The test never reads it while it is being written.
class MapTier final : public Tier {
 public:
  MapTier() : Tier({.name = "map", .readers = 1, .sheds = false}, {}) {}

  std::shared_ptr<const Holding> find(const Sequence& sequence, std::int64_t /*from*/) override {
    const auto found = std::make_shared<Copies>();
    for (const Key& key : sequence.keys) {
      if (!values_.contains(key)) break;
      found->values.push_back(values_[key]);
    }
    return found;
  }

  std::shared_ptr<const Holding> pick(std::span<const Key> keys, std::span<const Sought> /*sought*/,
                                      std::vector<bool>& held) override {
    const auto found = std::make_shared<Copies>();
    held.clear();
    for (const Key& key : keys) {
      held.push_back(values_.contains(key));
      if (held.back()) found->values.push_back(values_[key]);
    }
    return found;
  }

  void write(const PooledChunks& source, Held& held) override {
    for (auto chunk = source.first; chunk < source.end(); ++chunk, ++written) {
      auto& value = values_[source.sequence->keys[chunk]];
      value.resize(stored_chunk::bytes_of(source, chunk));
      stored_chunk::write(source, chunk, value.data());
    }
    held = source.end();
  }

  void clear() override { values_.clear(); }
  void close() override {}

 private:
  struct Copies final : Holding {
    [[nodiscard]] std::int64_t end() const override { return std::ssize(values); }
    void read(std::span<const Range> ranges, const Sink& sink) const override {
      for (std::size_t i = 0; i < ranges.size(); ++i)
        sink(i, ByteView(values[ranges[i].chunk]).subspan(ranges[i].offset, ranges[i].bytes));
    }
    void drop(std::span<const std::int64_t> /*chunks*/) const override {}

    std::vector<std::vector<std::byte>> values;
  };

  std::map<Key, std::vector<std::byte>> values_;
};

TEST(Cache, ChunksOfTwoFormatsShareOnePool) {
  const auto cache = open_cache({.capacity = 1 << 16, .timeout = kLongWait});
  const auto wide = sequence_of(1, 5, 2, 1024);
  const auto deep = sequence_of(2, 7, 4, 128);
  EXPECT_EQ(write_all(*cache, wide), 5);
  EXPECT_EQ(write_all(*cache, deep), 7);
  EXPECT_EQ(write_all(*cache, deep), 0);
  EXPECT_EQ(read_all(*cache, wide), 5);
  EXPECT_EQ(read_all(*cache, deep), 7);
  EXPECT_EQ(cache->stats().pool.stored_bytes, (5 * 2 * 1024) + (7 * 4 * 128));
  EXPECT_EQ(cache->stats().pool.leased, 0);
}

TEST(Cache, AFurtherTierHoldsWhatThePoolCannot) {
  const auto cache = open_cache({.capacity = 4096,
                                 .spare_bytes = 2048,
                                 .timeout = kLongWait,
                                 .tiers = {[] { return std::make_unique<MapTier>(); }}});
  const auto sequence = sequence_of(1, 13, 2, 512);
  EXPECT_EQ(write_all(*cache, sequence), 4);
  EXPECT_TRUE(cache->flush("test"));
  EXPECT_EQ(read_all(*cache, sequence), 13);
  const TierStats tier = cache->stats().tiers.at("map");
  EXPECT_EQ(tier.written_chunks, 13);
  EXPECT_EQ(tier.loaded_chunks, 9);
  testing::expect_error<InvalidArgument>("a chunk's size",
                                         [&] { cache->lookup(sequence_of(2, 1, 1, 4096)); });
}

TEST(Cache, ALeaseServesOnlyItsOwnCacheAndMayOutliveIt) {
  auto cache = open_cache({.capacity = 4096, .timeout = kLongWait});
  const auto sequence = sequence_of(1, 2, 1, 512);
  write_all(*cache, sequence);
  const LeaseHandle found = cache->lookup(sequence).lease;
  EXPECT_EQ(cache->stats().pool.leased, 2);
  EXPECT_TRUE(cache->open_read(*found, 0, 0, 2));
  EXPECT_FALSE(open_cache({.capacity = 4096})->open_read(*found, 0, 0, 2));
  testing::expect_error<InvalidArgument>("a read's or a write's", [&] { cache->next(*found, {}); });
  cache->clear("test");
  EXPECT_FALSE(cache->open_read(*found, 0, 0, 2));
  cache.reset();
}

}  // namespace
}  // namespace tokenferry::kv
