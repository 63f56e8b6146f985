#include "kv/tiers/disk.hpp"

#include <algorithm>
#include <filesystem>
#include <iterator>
#include <utility>

#include "device/host_memory.hpp"
#include "kv/tiers/catalog.hpp"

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

class DiskHolding final : public Holding {
 public:
  DiskHolding(std::shared_ptr<Index> index, std::span<const Key> keys, DiskFiles& files,
              Catalog& catalog)
      : index_(std::move(index)),
        lease_(index_->find(keys, Use::lookup)),
        files_(files),
        catalog_(catalog) {}

  [[nodiscard]] std::int64_t end() const override { return lease_->size(); }

  void read(std::span<const Range> ranges, const Sink& sink) const override {
    thread_local DiskBuffer buffer;
    for (std::size_t i = 0; i < ranges.size(); ++i) {
      const Extent parcel = lease_->records(ranges[i].chunk).front();
      if (ranges[i].offset + ranges[i].bytes > parcel.bytes) continue;
      const std::int64_t lead = ranges[i].offset % kDiskBlock;
      const auto blocks = buffer.of(round_up(lead + ranges[i].bytes, kDiskBlock));
      files_.read(parcel.offset + ranges[i].offset - lead, blocks);
      sink(i, blocks.subspan(lead, ranges[i].bytes));
    }
  }

  void drop(std::span<const std::int64_t> chunks) const override {
    index_->drop(*lease_, chunks.front());
    catalog_.sweep();
  }

 private:
  std::shared_ptr<Index> index_;
  std::shared_ptr<const Lease> lease_;
  DiskFiles& files_;
  Catalog& catalog_;
};

/// Every chunk takes a block or more and a slot, and the header is one more slot.
std::int64_t blocks_within(std::int64_t capacity) {
  return (capacity - Catalog::kSlotBytes) / (kDiskBlock + Catalog::kSlotBytes);
}

Catalog::Owner owner_of(const KVStoreOptions& options, const record::KeyRing& ring) {
  Catalog::Owner owner{{}, options.seal ? 1U : 0U, options.seal ? ring.generation() : 0};
  std::copy_n(ring.id().begin(), owner.ring.size(), owner.ring.begin());
  return owner;
}

class Disk final : public Tier {
 public:
  Disk(const fs::path& folder, const KVStoreOptions& options, const record::KeyRing& ring,
       const Parcels& parcels, Tally& tally)
      : Tier(parcels, tally), catalog_(folder, owner_of(options, ring)), files_(folder) {
    if (options.disk_capacity) {
      blocks_ = blocks_within(*options.disk_capacity);
    } else {
      const std::int64_t own = files_.bytes_found();
      const auto free = static_cast<std::int64_t>(fs::space(folder).available);
      blocks_ = std::max(blocks_within(((free / options.shard_count) + own) / 2),
                         divide_up(std::max(own, parcels.largest()), kDiskBlock));
    }
    blocks_ = std::min(blocks_, kMostBlocks);
    index_ = make_index();
    const auto contents = catalog_.read(std::min(blocks_, kMostSlots), files_);
    index_->restore(contents.chunks);
    if (contents.damaged > 0) {
      tally.fault(concat(folder.string(), " has ", contents.damaged,
                         " entries that are damaged or lack their data"));
    }
    try {
      catalog_.sweep();
    } catch (const Error& error) {
      tally.fault(error.what());
    }
    files_.cut(blocks_ * kDiskBlock);
  }

  std::shared_ptr<const Holding> find(std::span<const Key> keys, std::int64_t /*from*/) override {
    return std::make_shared<DiskHolding>(index(), keys, files_, catalog_);
  }

  void write(std::span<const Key> keys, const Pooled& source,
             std::optional<std::int64_t>& held) override {
    if (full_.passed()) index_->give_back(std::exchange(unavailable_, {}));
    const auto prefix = index_->find(keys, Use::transfer);
    held = prefix->size();
    while (*held >= source.first && *held < source.end() && append(*prefix, source))
      held = prefix->size();
  }

  void sync() override {
    if (closed_) return;
    files_.sync();
    catalog_.sync();
  }

  void clear() override {
    unavailable_.clear();
    {
      const std::scoped_lock lock(mutex_);
      index_ = make_index();
    }
    catalog_.clear();
    catalog_.sync();
    files_.cut(0);
  }

  void close() override {
    if (closed_) return;
    std::exception_ptr failure;
    try {
      catalog_.sweep();
      catalog_.write_standings(index_->survey());
      sync();
    } catch (const Error&) {
      failure = std::current_exception();
    }
    closed_ = true;
    files_.close();
    catalog_.close();
    if (failure) std::rethrow_exception(failure);
  }

  [[nodiscard]] TierStats stats() const override {
    const auto counts = index()->counts();
    TierStats stats = tally_.stats();
    stats.chunks = counts.chunks;
    stats.stored_bytes = counts.stored_bytes;
    stats.evicted_chunks = counts.evicted;
    return stats;
  }

 private:
  static constexpr std::int64_t kMostBlocks = (DiskFiles::kFileBytes << 16) / kDiskBlock;
  static constexpr std::int64_t kMostSlots = 0xffff'fffe;

  std::shared_ptr<Index> make_index() {
    return std::make_shared<Index>(Extent{0, blocks_ * kDiskBlock},
                                   [this](std::int64_t slot) { catalog_.retire(slot); });
  }

  [[nodiscard]] std::shared_ptr<Index> index() const {
    const std::scoped_lock lock(mutex_);
    return index_;
  }

  /// Writes the chunk after `prefix`; false if there is no room. Evicted slots are emptied, then
  /// the parcel is written, then its slot: a process that dies at any point leaves a true index.
  bool append(Lease& prefix, const Pooled& source) {
    const std::int64_t chunk = prefix.size();
    const std::int64_t bytes = parcels_.bytes_of(source, chunk);
    const auto blocks = buffer_.of(round_up(bytes, kDiskBlock));
    parcels_.write(source, chunk, blocks.data());
    std::ranges::fill(blocks.subspan(bytes), std::byte{0});
    const auto room = index_->reserve(std::ssize(blocks));
    if (!room) return false;
    const Key& key = source.lease->key(chunk - source.first);
    std::int64_t slot = 0;
    try {
      catalog_.sweep();
      files_.write(room->offset, blocks);
      slot = catalog_.add(key, chunk == 0 ? -1 : prefix.tag(chunk - 1), *room);
    } catch (const DiskFull& error) {
      // For a while the files count as large as they can be, so that old chunks make the room.
      full_ = Deadline(kFullPause);
      unavailable_.push_back(*room);
      const Extent rest = index_->reserve_rest();
      if (rest.bytes == 0) throw;
      unavailable_.push_back(rest);
      tally_.fault(error.what());
      return true;
    } catch (...) {
      index_->give_back({*room});
      throw;
    }
    index_->insert(prefix, {&key, 1}, {{*room}}, {&slot, 1});
    ++tally_.written;
    catalog_.write_standing(slot, index_->standing(prefix, chunk));
    return true;
  }

  static constexpr Seconds kFullPause{5};

  Catalog catalog_;
  DiskFiles files_;
  std::int64_t blocks_ = 0;
  mutable std::mutex mutex_;  // For `index_`, which only the writing thread replaces.
  std::shared_ptr<Index> index_;
  DiskBuffer buffer_;
  Records unavailable_;
  Deadline full_{Seconds(0)};
  bool closed_ = false;
};

}  // namespace

std::unique_ptr<Tier> open_disk(const KVStoreOptions& options, const record::KeyRing& ring,
                                const Parcels& parcels, Tally& tally) {
  const std::int64_t least = Catalog::kSlotBytes + (divide_up(parcels.largest(), kDiskBlock) *
                                                    (kDiskBlock + Catalog::kSlotBytes));
  if (options.disk_capacity && *options.disk_capacity < least) {
    refuse("KVStore", "disk_capacity must hold one chunk, which may take ", least, " bytes, got ",
           *options.disk_capacity);
  }
  fs::path folder = options.disk.value_or("");
  if (folder.empty()) refuse("KVStore", "disk must name a folder, got an empty path");
  if (options.shard_count > 1)
    folder /= concat("shard-", options.shard_index, "-of-", options.shard_count);
  try {
    fs::create_directories(folder);
    return std::make_unique<Disk>(fs::canonical(folder), options, ring, parcels, tally);
  } catch (const fs::filesystem_error& error) {
    refuse("KVStore", "disk must be a folder that can be written, got ", folder.string(), ": ",
           error.code().message());
  }
}

}  // namespace tokenferry::kv
