#include "kv/cache/tiers/disk.hpp"

#include <algorithm>
#include <filesystem>
#include <iterator>
#include <utility>

namespace tokenferry::kv {
namespace {

namespace fs = std::filesystem;

/// Memory that a drive can reach directly. Its contents do not survive growth.
class DiskBuffer {
 public:
  std::span<std::byte> of(std::int64_t bytes) {
    if (bytes > bytes_) {
      memory_ = device::map_private(round_up(bytes, std::int64_t{2} << 20));
      bytes_ = round_up(bytes, std::int64_t{2} << 20);
    }
    return {memory_.get(), static_cast<std::size_t>(bytes)};
  }

 private:
  device::Memory memory_;
  std::int64_t bytes_ = 0;
};

/// Every chunk takes a block or more and a slot, and the header is one more slot.
std::int64_t blocks_within(std::int64_t capacity) {
  return (capacity - Catalog::kSlotBytes) / (kDiskBlock + Catalog::kSlotBytes);
}

/// The files at a path, from when they are opened until they are closed or change under the store.
/// Any thread may look up, read and drop; the rest is for the tier's writer.
class DiskFolder {
 public:
  DiskFolder(const DiskOptions& options, Tier& tier)
      : tier_(tier), catalog_(options.path, options.owner), files_(options.path) {
    if (options.capacity) {
      blocks_ = blocks_within(*options.capacity);
    } else {
      const std::int64_t own = files_.bytes_found();
      const auto free = static_cast<std::int64_t>(fs::space(options.path).available);
      blocks_ = std::max(blocks_within(((free / options.shard_count) + own) / 2),
                         divide_up(std::max(own, options.largest_chunk), kDiskBlock));
    }
    blocks_ = std::min(blocks_, kMostBlocks);
    index_ = make_index();
    const auto contents = catalog_.read(std::min(blocks_, kMostSlots), files_);
    index_->restore(contents.chunks);
    if (contents.damaged > 0) {
      tier.fault(concat(options.path.string(), " has ", contents.damaged,
                        " entries that are damaged or lack their data"));
    }
    try {
      catalog_.sweep();
    } catch (const Error& error) {
      tier.fault(error.what());
    }
    files_.cut(blocks_ * kDiskBlock);
  }

  Catalog& catalog() { return catalog_; }
  DiskFiles& files() { return files_; }
  [[nodiscard]] std::int64_t capacity() const { return blocks_ * kDiskBlock; }
  [[nodiscard]] std::shared_ptr<Index> index() const {
    const std::scoped_lock lock(mutex_);
    return index_;
  }

  /// As `Tier::write`. It stops if the index is removed, since another store may then use the
  /// files.
  void write(const PooledChunks& source, Tier::Held& held) {
    if (full_.passed()) index_->give_back(std::exchange(unavailable_, {}));
    const Sequence& sequence = *source.sequence;
    const auto prefix = index_->find(sequence.keys, transfer_of(sequence));
    if (sequence.rating) index_->rate(*sequence.rating);
    held = prefix->size();
    const std::int64_t before = *held;
    while (*held >= source.first && *held < source.end() && catalog_.in_place() &&
           append(*prefix, source)) {
      if (sequence.loose()) index_->extend(*prefix, sequence.keys);
      held = prefix->size();
    }
    if (!sequence.rating) return;
    index_->rate(*sequence.rating);
    for (auto chunk = before; chunk < *held; ++chunk)
      catalog_.write_standing(prefix->tag(chunk), index_->standing(*prefix, chunk));
  }

  void sync() {
    files_.sync();
    catalog_.sync();
  }

  /// Evicted chunks have left their bytes in the free room, so all of that is wiped too. A load
  /// from wiped room fails its check. No failure keeps it from erasing the rest.
  void drop(const DropOrder& order, Erasure& erasure) {
    index_->attribute(order.tenant, [this](const Records& stored) { return read_tenant(stored); });
    buffer_ = {};
    Records wiped = index_->drop_tenant(order, erasure);
    wiped.insert(wiped.end(), unavailable_.begin(), unavailable_.end());
    for (std::optional<std::int64_t> offset = 0; offset;)
      offset = index_->visit_free(*offset, INT64_MAX, [&](Extent gap) { wiped.push_back(gap); });
    try {
      catalog_.sweep();
    } catch (const Error& error) {
      if (!catalog_.in_place()) throw;  // The files may be another store's.
      erasure.fail(error.what());
    }
    for (const std::string& cause : files_.wipe(wiped)) erasure.fail(cause);
    catalog_.sync();
  }

  void clear() {
    unavailable_.clear();
    {
      const std::scoped_lock lock(mutex_);
      index_ = make_index();
    }
    catalog_.clear();
    catalog_.sync();
    files_.cut(0);
  }

  void close() {
    std::exception_ptr failure;
    try {
      catalog_.sweep();
      catalog_.write_standings(index_->survey());
      sync();
    } catch (const Error&) {
      failure = std::current_exception();
    }
    files_.close();
    catalog_.close();
    if (failure) std::rethrow_exception(failure);
  }

 private:
  static constexpr std::int64_t kMostBlocks = (DiskFiles::kFileBytes << 16) / kDiskBlock;
  static constexpr std::int64_t kMostSlots = 0xffff'fffe;

  std::shared_ptr<Index> make_index() {
    return std::make_shared<Index>(Extent{0, blocks_ * kDiskBlock},
                                   [this](std::int64_t slot) { catalog_.retire(slot); });
  }

  std::optional<Pseudonym> read_tenant(const Records& stored) try {
    const auto block = buffer_.of(kDiskBlock);
    files_.read(stored.front().offset, block);
    return stored_chunk::tenant_of(block);
  } catch (const Error& error) {
    tier_.fault(error.what());
    return std::nullopt;
  }

  /// Writes the chunk after `prefix`; false if there is no room. Evicted slots are emptied, then
  /// the chunk is written, then its slot: a process that dies at any point leaves a true index.
  bool append(Lease& prefix, const PooledChunks& source) {
    const std::int64_t chunk = prefix.size();
    const std::int64_t bytes = stored_chunk::bytes_of(source, chunk);
    const auto blocks = buffer_.of(round_up(bytes, kDiskBlock));
    stored_chunk::write(source, chunk, blocks.data());
    std::ranges::fill(blocks.subspan(bytes), std::byte{0});
    const auto room = index_->reserve(std::ssize(blocks));
    if (!room) return false;
    const Key& key = source.sequence->keys[chunk];
    std::int64_t slot = 0;
    try {
      catalog_.sweep();
      files_.write(room->offset, blocks);
      const bool alone = chunk == 0 || source.sequence->loose();
      slot = catalog_.add(key, alone ? -1 : prefix.tag(chunk - 1), *room);
    } catch (const DiskFull& error) {
      // For a while the files count as large as they can be, so that old chunks make the room.
      full_ = Deadline(kFullPause);
      unavailable_.push_back(*room);
      const Extent rest = index_->reserve_rest();
      if (rest.bytes == 0) throw;
      unavailable_.push_back(rest);
      tier_.fault(error.what());
      return true;
    } catch (...) {
      index_->give_back({*room});
      throw;
    }
    index_->insert(prefix, {&key, 1}, {{*room}}, {&slot, 1}, nullptr, 0,
                   source.sequence->pseudonym());
    ++tier_.written;
    tier_.written_bytes += bytes;
    catalog_.write_standing(slot, index_->standing(prefix, chunk));
    return true;
  }

  static constexpr Seconds kFullPause{5};

  Tier& tier_;
  Catalog catalog_;
  DiskFiles files_;
  std::int64_t blocks_ = 0;
  mutable std::mutex mutex_;  // For `index_`, which only the writing thread replaces.
  std::shared_ptr<Index> index_;
  DiskBuffer buffer_;
  Records unavailable_;
  Deadline full_{Seconds(0)};
};

class DiskHolding final : public Holding {
 public:
  /// Without a folder it holds nothing.
  template <class Find>
  DiskHolding(std::shared_ptr<DiskFolder> folder, const Find& find)
      : folder_(std::move(folder)),
        index_(folder_ ? folder_->index() : nullptr),
        lease_(folder_ ? find(*index_) : nullptr) {}

  [[nodiscard]] std::int64_t end() const override { return lease_ ? lease_->size() : 0; }

  void read(std::span<const Range> ranges, const Sink& sink) const override {
    thread_local DiskBuffer buffer;
    for (std::size_t i = 0; i < ranges.size(); ++i) {
      const Extent stored = lease_->records(ranges[i].chunk).front();
      if (ranges[i].offset + ranges[i].bytes > stored.bytes) continue;
      const std::int64_t lead = ranges[i].offset % kDiskBlock;
      const auto blocks = buffer.of(round_up(lead + ranges[i].bytes, kDiskBlock));
      folder_->files().read(stored.offset + ranges[i].offset - lead, blocks);
      sink(i, blocks.subspan(lead, ranges[i].bytes));
    }
  }

  void drop(std::span<const std::int64_t> chunks) const override {
    for (const std::int64_t chunk : chunks) index_->drop(*lease_, chunk);
    folder_->catalog().sweep();
  }

 private:
  std::shared_ptr<DiskFolder> folder_;
  std::shared_ptr<Index> index_;
  std::shared_ptr<const Lease> lease_;
};

/// Open files outlive their names, so every write, sync and clear first checks that the path still
/// leads to them. If not, their chunks are lost, and the next write starts anew. An index that this
/// store did not open marks the folder as another store's, and nothing in it is touched.
class Disk final : public Tier {
 public:
  // Reads of a megabyte fill an NVMe drive at a depth of eight.
  Disk(DiskOptions options, const KVStoreOptions::Log& log)
      : Tier({.name = "disk", .readers = 8, .sheds = false}, log), options_(std::move(options)) {
    open();
  }

  std::shared_ptr<const Holding> find(const Sequence& sequence, std::int64_t /*from*/) override {
    return std::make_shared<DiskHolding>(
        folder(), [&](Index& index) { return index.find(sequence.keys, Use::lookup); });
  }

  std::shared_ptr<const Holding> pick(std::span<const Key> keys, std::span<const Sought> /*sought*/,
                                      std::vector<bool>& held) override {
    held.assign(keys.size(), false);
    return std::make_shared<DiskHolding>(folder(),
                                         [&](Index& index) { return index.pick(keys, held); });
  }

  void rate(const Rating& rating) override {
    if (const auto current = folder()) current->index()->rate(rating);
  }

  void write(const PooledChunks& source, Held& held) override {
    check_folder();
    ensure_open();
    if (const auto& prompt = source.sequence->prompt;
        prompt && options_.owner.sealed == 1 && prompt->newest_key > options_.owner.generation) {
      folder_->catalog().raise_generation(options_.owner.generation = prompt->newest_key);
    }
    folder_->write(source, held);
  }

  void drop(const DropOrder& order, Erasure& erasure) override {
    if (closed_) throw Error("the store is closed");
    check_folder();
    if (fs::exists(options_.path)) ensure_open();  // Data files may have outlived their index.
    if (folder_) folder_->drop(order, erasure);
  }

  void sync() override {
    if (closed_) return;
    if (folder_) folder_->sync();
    check_folder();
    if (std::exchange(lost_, false))
      throw Error(concat("the chunks that were in ", options_.path.string(), " are lost"));
  }

  void clear() override {
    if (closed_) return;
    check_folder();
    lost_ = false;
    folder_ ? folder_->clear() : require_vacant();
  }

  void close() override {
    if (std::exchange(closed_, true)) return;
    check_folder();
    if (folder_) folder_->close();
  }

  [[nodiscard]] TierStats stats() const override {
    const auto current = folder();
    const auto counts = current ? current->index()->counts() : ChunkCounts{};
    TierStats stats = Tier::stats();
    stats.chunks = counts.chunks;
    stats.stored_bytes = counts.stored_bytes;
    stats.evicted_chunks = counts.evicted;
    stats.capacity_bytes = current ? current->capacity() : 0;
    return stats;
  }

  Usages inventory() override {
    const auto current = folder();
    return current ? current->index()->inventory() : Usages();
  }

 private:
  [[nodiscard]] std::shared_ptr<DiskFolder> folder() const {
    const std::scoped_lock lock(mutex_);
    return folder_;
  }

  void replace(std::shared_ptr<DiskFolder> folder) {
    const std::scoped_lock lock(mutex_);
    folder_.swap(folder);
  }

  void open() {
    fs::create_directories(options_.path);
    replace(std::make_shared<DiskFolder>(options_, *this));
  }

  /// Lets go of a folder that has changed. Hits from before may still read its files.
  void check_folder() {
    if (!folder_ || (folder_->catalog().intact() && folder_->files().intact())) return;
    const bool ours = folder_->catalog().in_place();
    folder_->catalog().close();
    replace(nullptr);
    lost_ = true;
    fault(concat(options_.path.string(), " was removed, emptied or replaced while in use"));
    if (ours) open();  // It keeps the chunks that still have their data.
  }

  void ensure_open() {
    if (folder_) return;
    require_vacant();
    open();
  }

  void require_vacant() const {
    if (!fs::exists(Catalog::path_in(options_.path))) return;
    throw Error(concat(options_.path.string(), " now holds another store's files, which this ",
                       "store leaves alone; remove them, or make the store again"));
  }

  DiskOptions options_;
  mutable std::mutex mutex_;            // For `folder_`, which only the writing thread replaces.
  std::shared_ptr<DiskFolder> folder_;  // Null after a change, until it is opened again.
  bool lost_ = false;                   // Whether the next sync must report a change.
  bool closed_ = false;
};

}  // namespace

std::unique_ptr<Tier> open_disk(DiskOptions options, const KVStoreOptions::Log& log) {
  const std::int64_t least = Catalog::kSlotBytes + (divide_up(options.largest_chunk, kDiskBlock) *
                                                    (kDiskBlock + Catalog::kSlotBytes));
  if (options.capacity && *options.capacity < least) {
    refuse("KVStore", "disk_capacity must hold one chunk, which may take ", least, " bytes, got ",
           *options.capacity);
  }
  const fs::path folder = options.path;
  try {
    // Links stay in the path, since a restart would follow them to wherever they lead by then.
    options.path = fs::absolute(folder);
    return std::make_unique<Disk>(std::move(options), log);
  } catch (const fs::filesystem_error& error) {
    refuse("KVStore", "disk must be a folder that can be written, got ", folder.string(), ": ",
           error.code().message());
  }
}

}  // namespace tokenferry::kv
