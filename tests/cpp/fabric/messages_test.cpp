#include "fabric/network/messages.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <vector>

namespace tokenferry::fabric {
namespace {

/// Whether a record that `sender` seals next is the one that `receiver` opens next.
bool passes_between(Channel& sender, Channel& receiver) {
  const auto backend = device::open_cpu();
  const auto coder = cpu_coder(1);
  std::vector<std::byte> sent(100, std::byte{7});
  std::vector<std::byte> received(sent.size());
  Messages out(*backend, MemoryKind::host, 512);
  Messages in(*backend, MemoryKind::host, 512);
  out.cut(std::array{Extent{{0, sent}, false}}, {&sender, 1}, Content::rows);
  in.cut(std::array{Extent{{0, received}, false}}, {&receiver, 1}, Content::rows);
  coder->seal(out.tasks(), {});
  std::ranges::copy(out.parts(0)[0].bytes, in.parts(0)[0].bytes.begin());
  coder->open(in.tasks(), {});
  return !in.failure() && received == sent;
}

TEST(Channel, BothEndsReplaceTheKeyAtTheSameRecord) {
  const record::SecretKey first(record::random_key());
  const record::SecretKey second(record::hkdf_sha256(first, {}, "tokenferry key update"));
  const Channel start{0, 1, first, kRecordsPerKey - 1, record::Cipher::aes256_gcm};
  Channel sender = start;
  Channel receiver = start;
  for (const record::SecretKey& key : {first, second, second}) {
    EXPECT_TRUE(passes_between(sender, receiver));
    EXPECT_TRUE(sender.key == key);
  }

  // A receiver skips the records of a call that the ranks refuse.
  Channel skipping = start;
  sender.serial = skipping.serial = 2 * kRecordsPerKey;
  EXPECT_TRUE(passes_between(sender, skipping));
  EXPECT_FALSE(sender.key == second);

  receiver.serial = sender.serial;
  receiver.key_updates = sender.key_updates;
  EXPECT_FALSE(passes_between(sender, receiver)) << "the former key opens the record";
}

}  // namespace
}  // namespace tokenferry::fabric
