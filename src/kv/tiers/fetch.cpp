#include "kv/tiers/fetch.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <iterator>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <utility>

#include "device/cpu/vectors.hpp"
#include "kv/tiers/arrivals.hpp"

namespace tokenferry::kv {
namespace {

// A read covers about this much: layers of one chunk, or several small chunks. Less would not fill
// a drive or a socket, and more would delay the first layer.
constexpr std::int64_t kReadBytes = std::int64_t{1} << 20;
constexpr std::int64_t kMostRanges = 16;

/// The reads of one load, by tier. Only the next of them is in the tier's queue, so loads take
/// turns read by read, and a short one does not wait for all of a long one.
class Reads {
 public:
  /// Adds reads of `range_of(chunk)` for the chunks from `first` to `end`, each from the tier that
  /// holds it. `sink(chunk, bytes)` gets what is read. Both must keep `arrivals` alive.
  template <class RangeOf, class Sink>
  void add(const Holdings& holdings, std::int64_t first, std::int64_t end, Arrivals& arrivals,
           std::size_t stage, const RangeOf& range_of, const Sink& sink) {
    for (const auto& source : holdings.sources) {
      const std::int64_t last = std::min(end, source.holding->end());
      for (auto chunk = std::max(first, source.first); chunk < last;) {
        std::vector<Range> ranges;
        for (std::int64_t bytes = 0;
             chunk < last && 2 * bytes < kReadBytes && std::ssize(ranges) < kMostRanges; ++chunk) {
          bytes += ranges.emplace_back(range_of(chunk)).bytes;
        }
        arrivals.add(stage, 1);
        by_level_[source.level].push_back(
            [source, ranges = std::move(ranges), &arrivals, stage, sink] {
              try {
                if (arrivals.stopped) return;
                source.holding->read(ranges, [&](std::size_t index, ByteView bytes) {
                  if (std::ssize(bytes) == ranges[index].bytes) sink(ranges[index].chunk, bytes);
                });
              } catch (const std::exception& error) {
                if (!arrivals.stopped) source.level->tally.fault(error.what());
              }
              arrivals.add(stage, -1);
            });
      }
    }
  }

  void start() {
    for (auto& [level, reads] : by_level_)
      queue_next(level->readers, std::make_shared<Backlog>(std::move(reads)));
  }

 private:
  using Backlog = std::deque<TaskQueue::Task>;

  /// One task at a time has `backlog`. It hands that on before it reads, so all threads are used.
  static void queue_next(TaskQueue& readers, std::shared_ptr<Backlog> backlog) {
    readers.submit([&readers, backlog = std::move(backlog)] {
      const TaskQueue::Task read = std::move(backlog->front());
      backlog->pop_front();
      if (!backlog->empty()) queue_next(readers, backlog);
      read();
    });
  }

  std::map<Level*, Backlog> by_level_;
};

}  // namespace

struct Manifest::State {
  Holdings holdings;
  std::int64_t first = 0;
  std::vector<Key> keys;
  std::vector<std::optional<Parcels::Table>> tables;
  mutable std::vector<std::atomic<std::int64_t>> bytes_read;  // By chunk.
  Arrivals arrivals{1};

  [[nodiscard]] const Parcels& parcels() const { return holdings.sources.front().level->parcels; }

  /// A chunk without a table gets room for a header.
  [[nodiscard]] std::uint32_t record_bytes(std::int64_t chunk, std::int64_t layer) const {
    const auto& table = tables[chunk - first];
    return table ? table->lines[layer].bytes : sizeof(record::Header);
  }
};

Manifest::Manifest(const Holdings& holdings, std::span<const Key> keys, std::int64_t first,
                   std::int64_t end)
    : state_(std::make_shared<State>()) {
  state_->holdings = holdings;
  state_->first = first;
  state_->keys.assign(keys.begin() + first, keys.begin() + end);
  state_->tables.resize(end - first);
  state_->bytes_read = std::vector<std::atomic<std::int64_t>>(end - first);
  Reads reads;
  reads.add(
      holdings, first, end, state_->arrivals, 0,
      [&](std::int64_t chunk) { return Range{chunk, 0, state_->parcels().table_bytes()}; },
      [state = state_](std::int64_t chunk, ByteView bytes) {
        const std::int64_t own = chunk - state->first;
        state->bytes_read[own] += std::ssize(bytes);
        state->tables[own] = state->parcels().read_table(state->keys[own], bytes);
      });
  reads.start();
}

Manifest::~Manifest() { state_->arrivals.stopped = true; }

bool Manifest::read(Seconds patience) const { return state_->arrivals.complete(0, patience); }

bool Manifest::delivered(std::int64_t chunk) const {
  std::int64_t bytes = state_->parcels().table_bytes();
  for (std::int64_t layer = 0; layer < state_->parcels().layers(); ++layer)
    bytes += state_->record_bytes(chunk, layer);
  return state_->bytes_read[chunk - state_->first] == bytes;
}

void Manifest::add_to(observe::Transfer& account) const {
  for (const auto& source : state_->holdings.sources) {
    auto& bytes = source.level->tally.name() == "disk" ? account.disk_bytes : account.remote_bytes;
    const auto end = std::min(source.holding->end(), state_->first + std::ssize(state_->keys));
    for (auto chunk = std::max(source.first, state_->first); chunk < end; ++chunk) {
      for (std::int64_t layer = 0; layer < state_->parcels().layers(); ++layer)
        bytes += state_->record_bytes(chunk, layer);
    }
  }
}

struct Fetch::State {
  State(std::shared_ptr<const Manifest::State> manifest, const Pool& pool, std::int64_t first,
        std::vector<Records> records)
      : manifest(std::move(manifest)),
        pool(pool),
        first(first),
        records(std::move(records)),
        layers(this->manifest->parcels().layers()),
        band(divide_up(kReadBytes * layers, this->manifest->parcels().largest())),
        arrivals(divide_up(layers, band)) {}

  /// Copies the records of the layers from `layer` on, which `bytes` covers, to their places.
  void deliver(std::int64_t chunk, std::int64_t layer, ByteView bytes) {
    const std::int64_t own = chunk - manifest->first;
    const auto& table = manifest->tables[own];
    manifest->bytes_read[own] += std::ssize(bytes);
    const std::shared_lock lock(pool_use);
    if (!table || arrivals.stopped) return;
    for (; !bytes.empty(); ++layer) {
      const Parcels::Line& line = table->lines[layer];
      if (manifest->parcels().sound(manifest->keys[own], line, bytes.first(line.bytes))) {
        std::byte* target = pool.at(records[chunk - first][layer].offset);
        vectors.copy({bytes.data(), &target, 1, line.bytes, nullptr}, device::Stores::streaming);
      }
      bytes = bytes.subspan(line.bytes);
    }
    vectors.fence();
  }

  std::shared_ptr<const Manifest::State> manifest;
  const Pool& pool;
  std::int64_t first;
  std::vector<Records> records;
  std::int64_t layers;
  std::int64_t band;  // The layers of one read.
  Arrivals arrivals;
  device::Vectors vectors = device::supported_vectors().front();
  std::shared_mutex pool_use;
  bool started = false;
};

Fetch::Fetch(const Manifest& manifest, const Pool& pool, Room from, std::int64_t first,
             std::int64_t end)
    : first_(first), room_(from, end - first) {
  const Manifest::State& tables = *manifest.state_;
  std::vector<std::uint32_t> sizes;
  for (std::int64_t layer = 0; layer < tables.parcels().layers(); ++layer) {
    sizes.clear();
    for (auto chunk = first; chunk < this->end(); ++chunk)
      sizes.push_back(tables.record_bytes(chunk, layer));
    room_.place(layer, 0, sizes);
  }
  state_ = std::make_shared<State>(manifest.state_, pool, first, room_.records());
}

void Fetch::start() {
  if (std::exchange(state_->started, true)) return;
  const Holdings& holdings = state_->manifest->holdings;
  std::vector<std::int64_t> offsets(room_.chunks(), state_->manifest->parcels().table_bytes());
  Reads reads;
  for (std::int64_t layer = 0; layer < state_->layers; layer += state_->band) {
    const auto range_of = [&](std::int64_t chunk) {
      Range range{chunk, offsets[chunk - first_], 0};
      for (auto next = layer; next < std::min(layer + state_->band, state_->layers); ++next) {
        const Extent extent = room_.records()[chunk - first_][next];
        std::memset(state_->pool.at(extent.offset), 0, sizeof(record::Header));
        range.bytes += extent.bytes;
      }
      offsets[chunk - first_] += range.bytes;
      return range;
    };
    reads.add(holdings, first_, end(), state_->arrivals, layer / state_->band, range_of,
              [state = state_, layer](std::int64_t chunk, ByteView bytes) {
                state->deliver(chunk, layer, bytes);
              });
  }
  reads.start();
  for (const auto& source : holdings.sources) {
    source.level->tally.loaded += std::max<std::int64_t>(
        0, std::min(end(), source.holding->end()) - std::max(first_, source.first));
  }
}

bool Fetch::arrived(std::size_t layer, Seconds patience) const {
  return state_->arrivals.complete(layer / state_->band, patience);
}

void Fetch::stop() {
  state_->arrivals.stopped = true;
  const std::scoped_lock lock(state_->pool_use);
}

}  // namespace tokenferry::kv
