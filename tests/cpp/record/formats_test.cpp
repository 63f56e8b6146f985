#include <sys/wait.h>
#include <unistd.h>

#include <bit>
#include <random>
#include <set>
#include <thread>

#include <gtest/gtest.h>

#include "support/parsers.hpp"

namespace tokenferry::record {
namespace {

using testing::open_record;
using testing::parses_as_keys;
using testing::sample_contexts;
using testing::sample_file;
using testing::sample_subject;
using testing::unpacks;

constexpr Cipher kSealed = Cipher::chacha20_poly1305;

std::span<const std::byte> bytes_of(const std::string& text) {
  return std::as_bytes(std::span(text));
}

class EachSample : public ::testing::TestWithParam<const char*> {};

INSTANTIATE_TEST_SUITE_P(StoredSamples, EachSample,
                         ::testing::Values("record-v1.bin", "record-v2.bin"));

TEST_P(EachSample, OpensForAWriterOfEitherCipherAndNotWithoutASeal) {
  const std::string record = sample_file(GetParam());
  for (const Cipher cipher : {kSealed, Cipher::aes256_gcm})
    EXPECT_EQ(open_record(bytes_of(record), cipher), sample_file("record-v1.raw"));
  EXPECT_FALSE(open_record(bytes_of(record), Cipher::none));
}

TEST_P(EachSample, EveryFlippedBitAndEveryTruncationFails) {
  const std::string record = sample_file(GetParam());
  ASSERT_GT(record.size(), 900U);
  for (std::size_t at = 0; at < record.size(); ++at) {
    for (int bit = 0; bit < 8; ++bit) {
      std::string flipped = record;
      flipped[at] = static_cast<char>(flipped[at] ^ (1 << bit));
      ASSERT_FALSE(open_record(bytes_of(flipped), kSealed)) << at << ":" << bit;
    }
    ASSERT_FALSE(open_record(bytes_of(record).first(at), kSealed)) << at;
  }
  // A header cannot talk the reader out of the check, or into the other cipher.
  for (const Cipher cipher : {Cipher::none, kSealed, Cipher::aes256_gcm}) {
    std::string other = record;
    other[offsetof(Header, cipher)] = static_cast<char>(cipher);
    other[offsetof(Header, version)] = static_cast<char>(version_for(cipher));
    EXPECT_EQ(open_record(bytes_of(other), kSealed).has_value(), other == record);
  }
}

TEST(SealContexts, TheTwoCiphersShareNoKey) {
  SealContexts contexts = sample_contexts(Cipher::aes256_gcm);
  const SealContext written = contexts.to_write(sample_subject());
  Header header = written.identity.header;
  EXPECT_EQ(header.version, 2);
  header.version = 1;
  header.cipher = kSealed;
  header.record_bytes = sizeof header;
  const SealContext read = contexts.to_read(sample_subject(), std::as_bytes(std::span(&header, 1)));
  ASSERT_TRUE(read.sealed());
  EXPECT_NE(std::bit_cast<Digest>(read.key), std::bit_cast<Digest>(written.key));
}

TEST(Parsers, SurviveSeededDamage) {
  std::mt19937 random(1);
  const auto damaged = [&](std::string text, std::size_t within) {
    for (auto edits = 1 + (random() % 4); edits > 0; --edits) {
      const auto at = random() % std::min(within, text.size());
      const auto kind = random() % 8;
      if (kind == 0) text.erase(at + 1, random() % 40);
      if (kind == 1) text.insert(at, text.substr(random() % text.size(), random() % 80));
      if (kind > 1) text[at] = static_cast<char>(random());
    }
    return text;
  };
  const std::string record = sample_file("record-v1.bin");
  const std::string keys = sample_file("keys-v1.txt");
  const std::string newer_keys = sample_file("keys-v2.txt");
  std::set<bool> unpacked;
  std::set<bool> parsed;
  for (int round = 0; round < 5000; ++round) {
    const std::string other = damaged(record, round % 2 == 0 ? entry_at(3) : record.size());
    ASSERT_EQ(open_record(bytes_of(other), kSealed).has_value(), other == record);
    unpacked.insert(unpacks(bytes_of(other)));
    parsed.insert(parses_as_keys(damaged(keys, keys.size())));
    parsed.insert(parses_as_keys(damaged(newer_keys, newer_keys.size())));
  }
  EXPECT_EQ(unpacked.size() + parsed.size(), 4U);  // The damage reached both outcomes of each.
}

TEST(KeyRing, ListedTenantsHaveTheirOwnKeysAndOthersDerivedOnes) {
  const auto ring = KeyRing::parse(sample_file("keys-v1.txt"), "sample");
  EXPECT_EQ(ring.of("test", "acme").naming.bytes()[0], std::byte{0x44});
  EXPECT_EQ(ring.of("test", "a").sealing.size(), 2U);
  const std::string longer{'a', '\0'};
  EXPECT_NE(ring.of("test", "a").naming, ring.of("test", longer).naming);
  EXPECT_NE(ring.of("test", "a").sealing, ring.of("test", longer).sealing);
  EXPECT_EQ(sample_contexts(kSealed).to_write(sample_subject()).identity.header.key_id, 2U);
}

/// A key, and the part of the nonce that tells records apart.
using Use = std::pair<Digest, std::uint64_t>;
using Uses = std::array<Use, 50>;

Uses one_save() {
  SealContexts contexts = sample_contexts(Cipher::aes256_gcm);
  Uses uses;
  for (Use& use : uses) {
    const SealContext context = contexts.to_write(sample_subject());
    use = {std::bit_cast<Digest>(context.key), context.identity.header.serial};
  }
  return uses;
}

TEST(SealContexts, NoKeyMeetsANonceTwiceAcrossThreadsAndForks) {
  std::vector<Uses> saves{one_save(), one_save(), {}, {}};
  {
    const std::jthread first([&] { saves[2] = one_save(); });
    const std::jthread second([&] { saves[3] = one_save(); });
  }
  for (int child = 0; child < 3; ++child) {
    std::array<int, 2> ends{};
    ASSERT_EQ(pipe(ends.data()), 0);
    const pid_t process = fork();
    if (process == 0) _exit(write(ends[1], one_save().data(), sizeof(Uses)) > 0 ? 0 : 1);
    close(ends[1]);
    ASSERT_EQ(read(ends[0], static_cast<void*>(saves.emplace_back().data()), sizeof(Uses)),
              sizeof(Uses));
    close(ends[0]);
    waitpid(process, nullptr, 0);
  }
  saves.push_back(one_save());
  std::set<Use> distinct;
  for (const Uses& uses : saves) distinct.insert(uses.begin(), uses.end());
  EXPECT_EQ(distinct.size(), 50 * saves.size());
}

}  // namespace
}  // namespace tokenferry::record
