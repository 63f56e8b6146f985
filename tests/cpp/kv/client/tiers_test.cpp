#include <map>
#include <mutex>
#include <thread>

#include "kv/cache/tiers/remote_queue.hpp"
#include "kv/rig.hpp"
#include "support/expect.hpp"
#include "support/folder.hpp"

namespace tokenferry::kv::rig {
namespace {

/// A server and its client in one, for one store after another.
class ModelServer {
 public:
  ModelServer() = default;
  ModelServer(const ModelServer&) = delete;
  ModelServer& operator=(const ModelServer&) = delete;
  ~ModelServer() {
    for (const auto& queue : queues_) queue->close();
  }

  std::shared_ptr<RemoteQueue> connect() {
    auto queue = queues_.emplace_back(std::make_shared<RemoteQueue>(60s));
    for (int i = 0; i < 2; ++i) {
      threads_.emplace_back([this, queue] {
        while (const auto request = queue->next()) answer(*request);
      });
    }
    return queue;
  }

  /// Flips a bit in every value, this far from its end.
  void damage(std::size_t from_end) {
    const std::scoped_lock lock(mutex_);
    for (auto& [name, value] : values_) value[value.size() - from_end] ^= std::byte{1};
  }

 private:
  void answer(RemoteRequest& request) {
    const std::scoped_lock lock(mutex_);
    std::vector<ByteView> replies;
    for (const auto& [name, offset, bytes] : request.items) {
      if (request.kind == RemoteRequest::Kind::write)
        values_[name].assign(&request.data[offset], &request.data[offset] + bytes);
      if (request.kind == RemoteRequest::Kind::erase) values_.erase(name);
      if (request.kind != RemoteRequest::Kind::read) continue;
      const auto found = values_.find(name);
      replies.push_back(found == values_.end() ? ByteView()
                                               : ByteView(found->second).subspan(offset, bytes));
    }
    request.finish(replies);
  }

  std::mutex mutex_;
  std::map<std::string, Bytes> values_;
  std::vector<std::shared_ptr<RemoteQueue>> queues_;
  std::vector<std::jthread> threads_;
};

enum class Below : std::uint8_t { disk, remote, both };

struct TieredRig {
  testing::Folder folder;
  ModelServer server;
  Rig rig;
  Below below;

  TieredRig(bool on_gpu, unsigned seed, std::int64_t pool_chunks, Below below)
      : rig(on_gpu, seed, pool_chunks), below(below) {
    rig.options.key_file = TF_TEST_DATA "/keys-v1.txt";
    rig.options.log = [](const std::string&) {};
    if (below != Below::remote) rig.options.disk = folder.path();
    restart();
  }

  void restart() {
    if (below != Below::disk) rig.remote = server.connect();
    rig.reopen();
  }
};

class EachTieredMover : public ::testing::TestWithParam<bool> {};

TEST_P(EachTieredMover, RestoresAnyRangeAfterARestartThroughAPoolOfAnySize) {
  for (unsigned seed = 0; seed < 27; seed += GetParam() ? 4 : 1) {
    TieredRig tiered(GetParam(), seed, std::array{1, 5, 20}[seed / 3 % 3],
                     static_cast<Below>(seed / 9));
    Rig& rig = tiered.rig;
    const Ids tokens = run_of(0, 16 * kChunkTokens);
    const Ids from = rig.shuffled_pages();
    const auto saved = rig.image();
    rig.store->save(std::span(tokens).first(rig.random() % tokens.size()), from, {}, {});
    rig.store->save(tokens, from, {}, {});
    tiered.restart();
    for (int round = 0; round < 4; ++round) {  // Later rounds find a part in the pool.
      rig.scramble();
      const Ids to = rig.shuffled_pages();
      const Hit hit = rig.store->lookup(tokens, {});
      ASSERT_EQ(hit.tokens(), std::ssize(tokens)) << seed;
      std::uniform_int_distribution<std::int64_t> bound(0, kPages);
      const auto [first, end] = std::minmax({bound(rig.random), bound(rig.random)});
      const std::int64_t begin = round % 2 == 0 ? 0 : first;
      const auto expected = rig.after_load(saved, from, to, begin, end);
      rig.store->load(hit, to, {begin * kPageTokens, end * kPageTokens}).wait();
      ASSERT_TRUE(rig.image() == expected) << "seed " << seed << ", round " << round;
    }
    EXPECT_EQ(rig.store->stats().leased_chunks, 0);
  }
}

TEST_P(EachTieredMover, ALayerIsWholeAfterItsWaitThoughTheLoadTakesSeveralPasses) {
  TieredRig tiered(GetParam(), 2, 3, Below::disk);
  Rig& rig = tiered.rig;
  const Ids tokens = run_of(0, 16 * kChunkTokens);
  const Ids ids = rig.shuffled_pages();
  const auto saved = rig.image();
  rig.store->save(tokens, ids, {}, {});
  tiered.restart();
  rig.scramble();
  const auto expected = rig.after_load(saved, ids, ids, 0, kPages);
  const Transfer load = rig.store->load(rig.store->lookup(tokens, {}), ids, {});
  const Stream stream = rig.gpu != nullptr ? rig.gpu->new_stream() : Stream{};
  load.wait_layer(0, stream);
  if (rig.gpu != nullptr) rig.gpu->synchronize(stream);
  EXPECT_TRUE(rig.tensors[0].memory == expected[0] && rig.tensors[1].memory == expected[1]);
  load.wait();
}

TEST_P(EachTieredMover, DamageBelowNamesItsPagesAndNeverReachesThePool) {
  for (const unsigned seed : {2U, 3U}) {  // Sealed, and not.
    TieredRig tiered(GetParam(), seed, 8, Below::remote);
    Rig& rig = tiered.rig;
    const Ids tokens = run_of(0, 4 * kChunkTokens);
    const Ids ids = run_of(0, 4 * kChunkPages);
    rig.store->save(tokens, ids, {}, {});
    tiered.restart();
    tiered.server.damage(16);
    const auto error = testing::expect_error<IntegrityError>(
        "4 chunks", [&] { rig.store->load(rig.store->lookup(tokens, {}), ids, {}).wait(); });
    EXPECT_TRUE(error && error->pages() == ids);
    EXPECT_EQ(rig.store->stats().chunks, 0);
    EXPECT_EQ(rig.found(tokens), 0);
  }
}

TEST_P(EachTieredMover, ThreadsSaveLoadCancelAndEvictInEveryTierAtOnce) {
  TieredRig tiered(GetParam(), 5, 3, Below::both);
  Rig& rig = tiered.rig;
  rig.options.disk_capacity = (2 * rig.options.capacity) + (8 * 4096);
  tiered.restart();
  const Paged& last = rig.tensors[2];
  const Bytes original = last.memory;
  // A thread keeps 6 pages to save from and 6 to load into, and never writes the former.
  const auto work = [&](int thread) {
    const Ids from = run_of(12 * thread, 6);
    const Ids to = run_of((12 * thread) + 6, 6);
    for (int round = 0; round < (GetParam() ? 12 : 40); ++round) {
      const auto tokens_of = [&](int n) { return run_of((1000 * thread) + n, 2 * kChunkTokens); };
      const Transfer save = rig.store->save(tokens_of(round), from, {}, {});
      round % 4 == 1 ? save.cancel() : save.wait();
      rig.store->flush();
      const Hit hit = rig.store->lookup(tokens_of(round / 4 * 2), {});
      ASSERT_EQ(hit.tokens(), 2 * kChunkTokens);
      const Transfer load = rig.store->load(hit, to, {});
      round % 5 == 0 ? load.cancel() : load.wait();
      if (round % 5 == 0) continue;
      Bytes got = original;
      for (int i = 0; i < 6; ++i) last.copy_page(last.memory, to[i], got, from[i]);
      ASSERT_TRUE(got == original);
    }
  };
  {
    const std::array threads{std::jthread(work, 0), std::jthread(work, 1), std::jthread(work, 2),
                             std::jthread(work, 3)};
  }
  const KVStoreStats stats = rig.store->stats();
  const TierStats disk = stats.disk.value_or(TierStats{});
  const TierStats remote = stats.remote.value_or(TierStats{});
  EXPECT_GT(disk.evicted_chunks, 0);
  EXPECT_GT(remote.loaded_chunks, 0);
  EXPECT_EQ(disk.errors + remote.errors, 0);
}

TEST(GpuTiers, RestoreWhatAStoreOnTheCpuHasSealed) {
  for (const unsigned seed : {1U, 2U}) {  // Staging for many records, and for two.
    TieredRig tiered(false, seed, 5, Below::remote);
    const Ids tokens = run_of(0, 16 * kChunkTokens);
    const Ids from = tiered.rig.shuffled_pages();
    tiered.rig.store->save(tokens, from, {}, {});
    tiered.rig.store.reset();
    Rig gpu(true, seed, 5);
    gpu.options.key_file = tiered.rig.options.key_file;
    gpu.remote = tiered.server.connect();
    gpu.reopen();
    gpu.scramble();
    const Ids to = gpu.shuffled_pages();
    const auto expected = gpu.after_load(tiered.rig.image(), from, to, 0, kPages);
    gpu.store->load(gpu.store->lookup(tokens, {}), to, {}).wait();
    EXPECT_TRUE(gpu.image() == expected) << seed;
  }
}

INSTANTIATE_TEST_SUITE_P(Movers, EachTieredMover, ::testing::Bool(), mover_name);

}  // namespace
}  // namespace tokenferry::kv::rig
