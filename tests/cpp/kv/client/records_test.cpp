#include <algorithm>
#include <cstring>
#include <random>
#include <set>

#include "core/floats.hpp"
#include "kv/hardware.hpp"
#include "support/expect.hpp"

// The records in the pool, as the CPU and the GPU's kernels write and read them.
namespace tokenferry::kv {
namespace {

using Values = stand_in::Vector<std::uint16_t>;
using Ids = std::vector<std::int32_t>;

constexpr std::int64_t kPageValues = 9216 + 128;  // A chunk is a whole segment and a short one.
constexpr std::int64_t kRecordPages = 6;          // Two a chunk.
constexpr std::int64_t kLayerValues = kRecordPages * kPageValues;

Values normal_values(unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  Values values(2 * kLayerValues);
  std::ranges::generate(values, [&] { return narrow<BFloat16>(normal(random)).bits; });
  return values;
}

/// Two layers of BF16 under the sample's keys, saved when it is made.
struct RecordRig {
  Values values;
  Ids ids{0, 1, 2, 3, 4, 5};
  TestHardware hardware;
  Store store;

  RecordRig(bool on_gpu, Values initial, bool seal = true, bool pack = true)
      : values(std::move(initial)),
        hardware(on_gpu, 240'000),
        store({{layer(0)}, {layer(1)}},
              {.model = "m",
               .page_tokens = 1,
               .chunk_tokens = 2,
               .capacity = 1 << 20,
               .pack = pack,
               .seal = seal,
               .key_file = TF_TEST_DATA "/keys-v1.txt"},
              hardware.get()) {
    save();
  }

  TensorView layer(int number) {
    return hardware.on_device(TensorView::contiguous(&values[number * kLayerValues], kBFloat16,
                                                     {kRecordPages, kPageValues}));
  }

  void save(const char* tenant = "default") { store.save(ids, ids, {tenant}, {}).wait(); }
  std::span<std::byte> stored() {
    return {hardware.pool().at(0), static_cast<std::size_t>(store.stats().stored_bytes)};
  }

  /// Records lie side by side, layer by layer.
  std::span<std::byte> record(int number) {
    for (auto rest = stored();; --number) {
      record::Header header{};
      std::memcpy(&header, rest.data(), sizeof header);
      if (number == 0) return rest.first(header.record_bytes);
      rest = rest.subspan(header.record_bytes);
    }
  }

  void load() {
    std::ranges::fill(values, 0xabcd);
    store.load(store.lookup(ids, {}), ids, {}).wait();
  }

  /// Those records, and nothing else, must come back as zeros.
  void expect_failure(Values expected, const std::vector<int>& records) {
    const auto error = testing::expect_error<IntegrityError>("failed their check", [&] { load(); });
    std::set<std::int32_t> pages;
    for (const int number : records) {
      std::fill_n(&expected[2 * kPageValues * number], 2 * kPageValues, 0);
      pages.insert({2 * (number % 3), (2 * (number % 3)) + 1});
    }
    EXPECT_TRUE(values == expected);
    EXPECT_EQ(error ? error->pages() : Ids(), Ids(pages.begin(), pages.end()));
    EXPECT_EQ(store.lookup(ids, {}).tokens(), *pages.begin());
  }
};

/// Normal values mixed with every bit pattern, zeros, one value throughout, or pure noise.
Values hard_values(int kind) {
  Values values = normal_values(kind);
  std::mt19937 random(kind);
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (kind < 4 && i % 4 == 0) values[i] = static_cast<std::uint16_t>((i + kind) * 0x9e37U);
    if (kind == 4 && random() % 50 == 0) values[i] = 0;
    if (kind == 5) values[i] = i < kLayerValues ? 0xffff : 0;
    if (kind == 6) values[i] = static_cast<std::uint16_t>(random());
    if (kind == 7)
      values[i] =
          static_cast<std::uint16_t>((random() & 0x807fU) | ((233 + (random() % 23)) << 7U));
  }
  return values;
}

TEST(GpuRecords, BothDevicesWriteTheSameBytesAndEveryBitPatternSurvives) {
  for (int kind = 0; kind < 9; ++kind) {
    const Values values = hard_values(kind);
    RecordRig cpu(false, values, false);
    RecordRig gpu(true, values, false);
    ASSERT_TRUE(std::ranges::equal(cpu.stored(), gpu.stored())) << kind;
    const double ratio =
        2.0 * static_cast<double>(values.size()) / static_cast<double>(cpu.stored().size());
    EXPECT_GT(ratio, (std::array{1.1, 1.1, 1.1, 1.1, 1.35, 1.44, 0.99, 1.1, 1.42}[kind])) << kind;
    cpu.load();
    gpu.load();
    ASSERT_TRUE(cpu.values == values && gpu.values == values) << kind;
  }
}

TEST(GpuRecords, EachDeviceOpensWhatTheOtherSealed) {
  for (const int kind : {0, 6, 8}) {
    const Values values = hard_values(kind);
    RecordRig cpu(false, values);
    RecordRig gpu(true, values);
    ASSERT_EQ(cpu.stored().size(), gpu.stored().size());
    ASSERT_FALSE(std::ranges::equal(cpu.stored(), gpu.stored()));
    std::ranges::swap_ranges(cpu.stored(), gpu.stored());
    cpu.load();
    gpu.load();
    ASSERT_TRUE(cpu.values == values && gpu.values == values) << kind;
  }
}

TEST(GpuRecords, TheHostsRecordsOpenAmidTheGpusOwnAndDamageToThemIsFound) {
  const Values values = normal_values(1);
  RecordRig cpu(false, values);
  RecordRig gpu(true, values);
  EXPECT_EQ(cpu.record(0)[0], std::byte{2});
  EXPECT_EQ(gpu.record(0)[0], std::byte{1});
  for (const int number : {0, 2, 3, 4})
    std::ranges::copy(cpu.record(number), gpu.record(number).begin());
  gpu.load();
  EXPECT_TRUE(gpu.values == values);
  EXPECT_TRUE(std::ranges::equal(cpu.record(2), gpu.record(2)));
  gpu.record(4).back() ^= std::byte{1};
  gpu.expect_failure(values, {4});
}

class Damage : public ::testing::TestWithParam<bool> {};

TEST_P(Damage, AFlippedBitLeavesZerosAndTheStoreGoesOn) {
  const Values values = normal_values(1);
  std::mt19937 random(2);
  for (std::size_t round = 0; round < 40 && !HasFailure(); ++round) {
    RecordRig rig(GetParam(), values);
    const int number = static_cast<int>(round % 6);
    const auto record = rig.record(number);
    // Each word of the header and the entries, and then anywhere.
    record[round < 32 ? (4 * round) + (random() % 4) : random() % record.size()] ^=
        std::byte{1} << (random() % 8);
    rig.expect_failure(values, {number});
    if (GetParam() && round % 8 != 0) continue;  // The stand-in is slow.
    std::ranges::copy(values, rig.values.begin());
    rig.save();
    rig.load();
    EXPECT_TRUE(rig.values == values);
  }
}

TEST_P(Damage, ARecordOpensInNoOtherLayerChunkOrTenant) {
  const Values values = normal_values(1);
  for (const int other : {2, 4, 7}) {
    RecordRig rig(GetParam(), values, true, false);  // Unpacked, so that all have one size.
    rig.save("acme");
    std::ranges::copy(rig.record(other), rig.record(1).begin());
    rig.expect_failure(values, {1});
  }
}

TEST_P(Damage, ARecordThatWasCutShortFails) {
  const Values values = normal_values(1);
  RecordRig rig(GetParam(), values);
  std::ranges::fill(rig.record(5).last(16), std::byte{0});
  std::ranges::fill(rig.record(1).subspan(40), std::byte{0});
  rig.expect_failure(values, {1, 5});
}

TEST_P(Damage, RubbishInAnUnsealedRecordTouchesOnlyItsOwnPages) {
  const Values values = normal_values(1);
  std::mt19937 random(3);
  for (int round = 0; round < (GetParam() ? 24 : 40); ++round) {
    RecordRig rig(GetParam(), values, false);
    const auto record = rig.record(0).subspan(sizeof(record::Header));
    for (int i = 0; i < (round % 2 == 0 ? 2 : 9000); ++i) {
      record[round % 2 == 0 ? random() % 48 : 64 + (random() % 6000)] |=
          static_cast<std::byte>(random());
    }
    try {
      rig.load();
    } catch (const IntegrityError& error) {
      EXPECT_EQ(error.pages(), (Ids{0, 1}));
    }
    ASSERT_TRUE(std::equal(&values[2 * kPageValues], &values.back(), &rig.values[2 * kPageValues]));
  }
}

INSTANTIATE_TEST_SUITE_P(Movers, Damage, ::testing::Bool(), mover_name);

}  // namespace
}  // namespace tokenferry::kv
