#include "kv/cache/tiers/fetch.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <iterator>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <utility>

#include "device/cpu/vectors.hpp"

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
                if (!arrivals.stopped) source.level->tier->fault(error.what());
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
  using Backlog = std::deque<Worker::Task>;

  /// One task at a time has `backlog`. It hands that on before it reads, so all threads are used.
  static void queue_next(Worker& readers, std::shared_ptr<Backlog> backlog) {
    readers.submit([&readers, backlog = std::move(backlog)] {
      const Worker::Task read = std::move(backlog->front());
      backlog->pop_front();
      if (!backlog->empty()) queue_next(readers, backlog);
      read();
    });
  }

  std::map<Level*, Backlog> by_level_;
};

}  // namespace

std::shared_ptr<ChunkTables> ChunkTables::read(const Holdings& holdings,
                                               const std::shared_ptr<const Sequence>& sequence,
                                               std::int64_t first, std::int64_t end) {
  const std::shared_ptr<ChunkTables> own(
      new ChunkTables{holdings, sequence, first, decltype(tables)(end - first)});
  Reads reads;
  reads.add(
      holdings, first, end, own->arrivals, 0,
      [&](std::int64_t chunk) { return Range{chunk, 0, own->table_bytes}; },
      [own, sequence, first](std::int64_t chunk, ByteView bytes) {
        own->bytes_read[chunk - first] += std::ssize(bytes);
        own->tables[chunk - first] =
            stored_chunk::read_table(sequence->format, sequence->name(chunk), bytes);
      });
  reads.start();
  return {own.get(), [own](ChunkTables* /*chunk_tables*/) { own->arrivals.stopped = true; }};
}

std::int64_t ChunkTables::chunk_bytes(std::int64_t chunk) const {
  std::int64_t bytes = 0;
  for (std::int64_t layer = 0; layer < layers; ++layer) bytes += record_bytes(chunk, layer);
  return bytes;
}

std::map<std::string, std::int64_t> ChunkTables::tier_bytes() const {
  std::map<std::string, std::int64_t> all;
  for (const auto& source : holdings.sources) {
    const auto end = std::min(source.holding->end(), first + std::ssize(tables));
    for (auto chunk = std::max(source.first, first); chunk < end; ++chunk)
      all[source.level->tier->traits.name] += chunk_bytes(chunk);
  }
  return all;
}

struct Fetch::State {
  /// Copies the records of the layers from `layer` on, which `bytes` covers, into the pool.
  void deliver(std::int64_t chunk, std::int64_t layer, ByteView bytes) {
    const std::int64_t own = chunk - chunk_tables->first;
    const auto& table = chunk_tables->tables[own];
    const Sequence& sequence = *chunk_tables->sequence;
    chunk_tables->bytes_read[own] += std::ssize(bytes);
    const std::shared_lock lock(pool_use);
    if (!table || arrivals.stopped) return;
    for (; !bytes.empty(); ++layer) {
      const stored_chunk::Line& line = table->lines[layer];
      if (stored_chunk::sound(sequence.format, sequence.name(chunk), line,
                              bytes.first(line.bytes))) {
        std::byte* target = pool.at(records[chunk - first][layer].offset);
        vectors.copy({bytes.data(), &target, 1, line.bytes, nullptr}, device::Stores::streaming);
      }
      bytes = bytes.subspan(line.bytes);
    }
    vectors.fence();
  }

  std::shared_ptr<ChunkTables> chunk_tables;
  const Pool& pool;
  std::int64_t first;
  std::vector<Records> records;
  /// The layers of one read.
  std::int64_t band = divide_up(kReadBytes * chunk_tables->layers,
                                stored_chunk::largest(chunk_tables->sequence->format));
  Arrivals arrivals{static_cast<std::size_t>(divide_up(chunk_tables->layers, band))};
  device::Vectors vectors = device::supported_vectors().front();
  std::shared_mutex pool_use{};
  bool started = false;
};

Fetch::Fetch(const std::shared_ptr<ChunkTables>& chunk_tables, const Pool& pool, Room from,
             std::int64_t first, std::int64_t end)
    : room(from, first, end) {
  std::vector<std::uint32_t> sizes;
  for (std::int64_t layer = 0; layer < chunk_tables->layers; ++layer) {
    sizes.clear();
    for (auto chunk = first; chunk < room.end(); ++chunk)
      sizes.push_back(chunk_tables->record_bytes(chunk, layer));
    // Where room runs out, the last chunks give up theirs.
    for (auto chunk = first; chunk < room.end();) {
      chunk += std::ssize(
          room.allocate(chunk, std::span(sizes).subspan(chunk - first, room.end() - chunk)));
      if (chunk < room.end()) room.shrink(room.end() - 1);
    }
  }
  // NOLINTNEXTLINE(modernize-make-shared): an aggregate that cannot be moved.
  state_.reset(new State{chunk_tables, pool, first, room.records()});
}

void Fetch::start() {
  if (std::exchange(state_->started, true)) return;
  const ChunkTables& chunk_tables = *state_->chunk_tables;
  std::vector<std::int64_t> offsets(room.records().size(), chunk_tables.table_bytes);
  Reads reads;
  for (std::int64_t layer = 0; layer < chunk_tables.layers; layer += state_->band) {
    const auto range_of = [&](std::int64_t chunk) {
      Range range{chunk, offsets[chunk - room.first()], 0};
      for (auto next = layer; next < std::min(layer + state_->band, chunk_tables.layers); ++next) {
        const Extent extent = room.records()[chunk - room.first()][next];
        std::memset(state_->pool.at(extent.offset), 0, sizeof(record::Header));
        range.bytes += extent.bytes;
      }
      offsets[chunk - room.first()] += range.bytes;
      return range;
    };
    reads.add(chunk_tables.holdings, room.first(), room.end(), state_->arrivals,
              layer / state_->band, range_of,
              [state = state_, layer](std::int64_t chunk, ByteView bytes) {
                state->deliver(chunk, layer, bytes);
              });
  }
  reads.start();
  for (const auto& source : chunk_tables.holdings.sources) {
    source.level->tier->loaded += std::max<std::int64_t>(
        0, std::min(room.end(), source.holding->end()) - std::max(room.first(), source.first));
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
