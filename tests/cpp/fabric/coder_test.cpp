#include "fabric/network/coder.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <random>

#include "core/floats.hpp"
#include "stand_in/stand_in.hpp"
#include "support/parsers.hpp"

// The GPU's coder of segments, against the CPU's and the stored sample.
namespace tokenferry::fabric {
namespace {

using Bytes = stand_in::Vector<std::byte>;

/// One sealed record, whose raw bytes start `shift` bytes into their memory and end with it.
struct CoderRig {
  std::unique_ptr<Coder> coder;
  Bytes raw;
  Bytes stored;
  stand_in::Vector<record::SealContext> context;
  stand_in::Vector<SegmentTask> tasks;

  CoderRig(bool on_gpu, std::span<const std::uint32_t> sizes, std::size_t shift)
      : coder(on_gpu ? cuda_coder(0) : cpu_coder(1)), context(1) {
    std::size_t bytes = 0;
    for (const std::uint32_t size : sizes) bytes += size;
    raw.resize(shift + bytes);
    stored.resize(record::entry_at(sizes.size()) + bytes + (record::kUnit * sizes.size()));
    context[0].identity.header.cipher = record::Cipher::chacha20_poly1305;
    std::ranges::fill(context[0].key, 0x12345678);
    std::byte* next = raw.data() + shift;
    for (const std::uint32_t size : sizes) {
      const auto number = static_cast<std::uint32_t>(tasks.size());
      tasks.push_back({{}, context.data(), stored.data(), next, size, number, true, false});
      next += size;
    }
  }

  void run(void (Coder::*step)(std::span<SegmentTask>, Stream)) {
    (*coder.*step)(tasks, {});
    stand_in::Gpu().synchronize();
  }

  void fill_with_normal_values(float deviation) {
    std::mt19937 random(1);
    std::normal_distribution<float> normal(0, deviation);
    for (std::byte* at = tasks[0].raw; at + 2 <= raw.data() + raw.size(); at += 2) {
      const BFloat16 value = narrow<BFloat16>(normal(random));
      std::memcpy(at, &value, sizeof value);
    }
    raw.back() |= std::byte{0x80};
  }

  void measure() {
    run(&Coder::measure);
    std::vector<record::Form> forms;
    for (const SegmentTask& task : tasks) forms.push_back(task.form);
    context[0].identity.header.record_bytes = record::arrange(forms.data(), forms.size());
    for (SegmentTask& task : tasks) task.form = forms[task.number];
  }
};

TEST(GpuCoder, SealsTheCpusBytesAtAnyAddressAndSize) {
  for (const std::size_t shift : {0, 16, 2, 1}) {
    for (const std::uint32_t last : {256, 4224, 48, 22, 7}) {
      const std::array<std::uint32_t, 2> sizes{8192, last};
      CoderRig cpu(false, sizes, shift);
      CoderRig gpu(true, sizes, shift);
      for (CoderRig* rig : {&cpu, &gpu}) {
        rig->fill_with_normal_values(1);
        rig->measure();
        rig->run(&Coder::seal);
      }
      ASSERT_NE(gpu.tasks[0].form.mode, record::Mode::raw);
      ASSERT_TRUE(gpu.stored == cpu.stored) << shift << " " << last;
      std::ranges::fill(gpu.raw, std::byte{0});
      gpu.run(&Coder::open);
      ASSERT_TRUE(gpu.raw == cpu.raw) << shift << " " << last;
    }
  }
}

TEST(GpuCoder, OpensTheStoredSampleAndSealsItAgain) {
  const std::string file = testing::sample_file("record-v1.bin");
  const auto sample = std::as_bytes(std::span(file));
  CoderRig rig(true, testing::kSampleSegments, 0);
  std::ranges::copy(sample, rig.stored.begin());
  rig.context[0] = testing::sample_contexts(record::Cipher::chacha20_poly1305)
                       .to_read(testing::sample_subject(), sample);
  rig.run(&Coder::open);
  const std::string raw = testing::sample_file("record-v1.raw");
  ASSERT_TRUE(std::ranges::equal(rig.raw, std::as_bytes(std::span(raw))));

  for (SegmentTask& task : rig.tasks)
    std::memcpy(&task.form, &sample[record::entry_at(task.number)], sizeof task.form);
  std::fill(rig.stored.begin() + sizeof(record::Header), rig.stored.end(), std::byte{0});
  rig.run(&Coder::seal);
  EXPECT_TRUE(std::ranges::equal(std::span(rig.stored).first(sample.size()), sample));
}

TEST(GpuCoder, ASegmentThatFailsWritesNothing) {
  CoderRig rig(true, std::array<std::uint32_t, 3>{512, 48, 512}, 0);
  rig.fill_with_normal_values(1);
  rig.measure();
  rig.run(&Coder::seal);
  Bytes expected = rig.raw;
  std::fill_n(expected.begin(), 512 + 48, std::byte{7});
  std::ranges::fill(rig.raw, std::byte{7});
  for (const int number : {0, 1}) rig.stored[rig.tasks[number].form.offset] ^= std::byte{1};
  rig.run(&Coder::open);
  EXPECT_TRUE(rig.tasks[0].failed && rig.tasks[1].failed && !rig.tasks[2].failed);
  EXPECT_TRUE(rig.raw == expected);
}

TEST(GpuCoder, BytesThatChangeAfterTheyAreMeasuredStayInTheirSegment) {
  CoderRig rig(true, std::array{record::kSegmentBytes}, 0);
  rig.fill_with_normal_values(1);
  rig.measure();
  rig.fill_with_normal_values(1e9);  // Every value is now an escape.
  rig.run(&Coder::seal);
  const auto rest = std::span(rig.stored).subspan(rig.context[0].identity.header.record_bytes);
  EXPECT_EQ(std::ranges::count(rest, std::byte{0}), std::ssize(rest));
  rig.run(&Coder::open);
  EXPECT_FALSE(rig.tasks[0].failed);
}

}  // namespace
}  // namespace tokenferry::fabric
