#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <mutex>
#include <span>
#include <vector>

#include "core/file_lock.hpp"
#include "kv/cache/index.hpp"
#include "kv/cache/tiers/disk_files.hpp"

namespace tokenferry::kv {

/// The disk tier's index file: a header, then a slot for each chunk, whose number is the chunk's
/// tag. A slot is written in place and lies within one sector, so the file needs no log and no
/// compaction. docs/reference/formats.md is the specification. Any thread may call it.
class Catalog {
 public:
  static constexpr std::int64_t kSlotBytes = 64;

  class InUse : public Error {
   public:
    using Error::Error;
  };

  /// Under what the folder's chunks were saved.
  struct Owner {
    std::array<std::byte, 24> ring;  ///< The start of the key ring's id.
    std::uint32_t sealed;
    std::uint32_t generation;  ///< Of the key ring.
  };
  /// A server's folder has chunks of any ring, sealed or not, under labelled keys.
  static constexpr Owner kServer{{}, 2, 0};
  /// For a drop in a folder whose header is missing or damaged. It writes none.
  static constexpr Owner kUnknown{{}, 3, 0};

  /// Locks the file. Throws, and changes nothing, if it is another process's or another owner's.
  Catalog(const std::filesystem::path& folder, const Owner& owner);
  Catalog(const Catalog&) = delete;
  Catalog& operator=(const Catalog&) = delete;
  ~Catalog() { close(); }

  static std::filesystem::path path_in(const std::filesystem::path& folder) {
    return folder / "tokenferry-index";
  }
  /// As the header says, or `kUnknown`.
  static Owner owner_in(const std::filesystem::path& folder);
  /// For a store that has read a later key file.
  void raise_generation(std::uint32_t generation);
  /// Whether the path still leads to the file that is locked, and no other store's index has been
  /// copied over it. Only then is the folder this store's.
  [[nodiscard]] bool in_place();
  /// Whether the file also holds all that was written to it.
  [[nodiscard]] bool intact();

  struct Contents {
    std::vector<Index::Stored> chunks;
    std::int64_t damaged = 0;  ///< Slots and headers.
  };
  /// Reads the first `most` slots, and cuts off the rest. It leaves out chunks that `files` lacks,
  /// and all that follow them.
  Contents read(std::int64_t most, const DiskFiles& files);

  /// Writes a slot, and returns its number. `before` is that of the prefix, or -1.
  std::int64_t add(const Key& key, std::int64_t before, Extent extent);
  void write_standing(std::int64_t slot, std::uint64_t standing);
  /// Marks a slot for `sweep`.
  void retire(std::int64_t slot);
  /// Empties the retired slots. It must come before their chunks' room is written to.
  void sweep();
  void write_standings(std::span<const Index::Standing> standings);
  void clear();
  void sync();
  void close();

 private:
  struct Slot {
    Key key;
    std::uint64_t offset;
    std::uint32_t blocks;  // 0 in an empty slot.
    std::uint32_t before;  // 1 more than the prefix's slot, or 0.
    std::uint64_t standing;
    std::uint64_t check;
  };
  static_assert(sizeof(Slot) == kSlotBytes);

  class Writing;

  void check_owner();
  /// Compares the file with `slots_` if it has changed since this store last wrote to it.
  void notice_changes();
  void read_slots(std::int64_t most);
  [[nodiscard]] static std::uint64_t check_of(const Slot& slot, std::span<const Slot> all);
  void write_header();
  void write_slots(std::int64_t first, std::span<const Slot> slots);

  std::filesystem::path path_;
  Owner owner_;
  FileLock lock_;
  FileDescriptor file_;
  FileDescriptor folder_;
  bool header_current_ = false;
  bool header_damaged_ = false;
  std::mutex mutex_;              // For all but `retired_`, which lookups must not wait for.
  std::int64_t change_time_ = 0;  // The file's, when it was last known to match `slots_`.
  bool altered_ = false;
  bool foreign_ = false;  // Whether it has a valid slot that this store did not write.
  std::vector<Slot> slots_;
  std::vector<std::int64_t> empty_;
  std::mutex retiring_;
  std::vector<std::int64_t> retired_;
};

}  // namespace tokenferry::kv
