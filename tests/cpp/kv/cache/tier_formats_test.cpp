#include <algorithm>
#include <fstream>
#include <random>

#include "device/host_memory.hpp"
#include "kv/cache/tiers/catalog.hpp"
#include "kv/cache/tiers/stored_chunk.hpp"
#include "kv/client/layout.hpp"
#include "support/expect.hpp"
#include "support/folder.hpp"

namespace tokenferry::kv {
namespace {

using testing::Folder;

Key numbered_key(int number) {
  Key key{};
  key[0] = static_cast<std::byte>(number + 1);
  return key;
}

TEST(DiskFiles, ARangeMaySpanFilesAndACutFreesThem) {
  const Folder folder;
  const std::int64_t bytes = 5 * kDiskBlock;
  const auto memory = device::map_private(2 * bytes);
  const std::span written(memory.get(), bytes);
  const std::span read(memory.get() + bytes, bytes);
  std::mt19937 random(1);
  std::ranges::generate(written, [&] { return static_cast<std::byte>(random()); });
  DiskFiles(folder.path(), 2 * kDiskBlock).write(kDiskBlock, written);

  DiskFiles files(folder.path(), 2 * kDiskBlock);
  files.read(kDiskBlock, read);
  EXPECT_TRUE(std::ranges::equal(read, written));
  EXPECT_TRUE(files.covered({kDiskBlock, bytes}));
  EXPECT_FALSE(files.covered({kDiskBlock, bytes + kDiskBlock}));
  files.cut(3 * kDiskBlock);
  EXPECT_EQ(DiskFiles(folder.path(), 2 * kDiskBlock).bytes_found(), 3 * kDiskBlock);
  testing::expect_error<Error>("cut short", [&] { files.read(kDiskBlock, read); });
}

TEST(Catalog, AfterAnyDamageGivesOnlyTrueChunksBehindTheirTruePrefixes) {
  constexpr int kChunks = 12;
  const Folder folder;
  std::ofstream(folder.path() / "tokenferry-data-0") << std::string(kChunks * kDiskBlock, 'x');
  const DiskFiles files(folder.path());
  const auto parent_of = [](std::int64_t chunk) { return ((chunk + 1) / 2) - 1; };
  std::mt19937 random(2);
  std::int64_t lost = 0;
  for (int round = 0; round < 400; ++round) {
    {
      Catalog catalog(folder.path(), {});
      catalog.clear();
      for (int i = 0; i < kChunks; ++i)
        catalog.add(numbered_key(i), parent_of(i), {i * kDiskBlock, kDiskBlock});
    }
    std::fstream file(folder.path() / "tokenferry-index");
    for (int harm = 0; harm < round % 4; ++harm) {
      file.seekp(static_cast<std::streamoff>(random() % ((kChunks + 2) * Catalog::kSlotBytes)));
      file.put(static_cast<char>(random() % 2 == 0 ? random() : random() % kChunks));
    }
    file.close();

    const auto contents = Catalog(folder.path(), {}).read(1000, files);
    for (const auto& chunk : contents.chunks) {
      ASSERT_EQ(chunk.key, numbered_key(static_cast<int>(chunk.tag)));
      ASSERT_EQ(chunk.extent.offset, chunk.tag * kDiskBlock);
      ASSERT_EQ(chunk.extent.bytes, kDiskBlock);
      ASSERT_EQ(chunk.before < 0 ? -1 : contents.chunks.at(chunk.before).tag, parent_of(chunk.tag));
    }
    ASSERT_TRUE(round % 4 != 0 || std::ssize(contents.chunks) == kChunks);
    lost += kChunks - std::ssize(contents.chunks);
  }
  EXPECT_GT(lost, 0);
}

TEST(StoredChunk, ATableWithATrueCheckIsStillHeldToTheLayoutsSizes) {
  std::array<std::byte, 4096> memory{};
  const Layout layout("test", {{TensorView::contiguous(memory.data(), kBFloat16, {2, 1024})}}, 1,
                      true);
  const ChunkFormat format = layout.format(true);
  const Key key = numbered_key(0);
  const auto accepts = [&](std::int64_t bytes, std::uint32_t version = 1) {
    std::array<std::uint32_t, 8> words{0, 0, version, 0, static_cast<std::uint32_t>(bytes)};
    const auto table = std::as_writable_bytes(std::span(words));
    std::copy_n(record::checksum(key, table.subspan(8)).begin(), 8, table.begin());
    return stored_chunk::read_table(format, key, table).has_value();
  };
  const std::int64_t most = layout.layers[0].largest_record;
  EXPECT_TRUE(accepts(most));
  EXPECT_TRUE(accepts(most, 2));
  EXPECT_FALSE(accepts(most, 3));  // It lacks the check of its tenant.
  EXPECT_FALSE(accepts(most, 4));
  for (const std::int64_t bytes : {std::int64_t{0}, std::int64_t{16}, most - 1, most + 16, -most})
    EXPECT_FALSE(accepts(bytes)) << bytes;
}

}  // namespace
}  // namespace tokenferry::kv
