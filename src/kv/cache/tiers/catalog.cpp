#include "kv/cache/tiers/catalog.hpp"

#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <iterator>
#include <utility>

#include "core/new_file.hpp"

namespace tokenferry::kv {
namespace {

constexpr std::uint64_t kCatalogVersion = 1;
constexpr std::array<char, 16> kCatalogMagic{"tokenferry disk"};

struct CatalogHeader {
  std::array<char, 16> magic;
  std::uint64_t version;
  Catalog::Owner owner;
  std::uint64_t check;
};
static_assert(sizeof(CatalogHeader) == Catalog::kSlotBytes);

using Words = std::array<std::uint64_t, 8>;

/// Finds accidents, not forgeries. A digest from a library would take longer than the rest of
/// opening.
std::uint64_t stir(std::span<const std::uint64_t> words) {
  std::uint64_t sum = 1;
  for (const std::uint64_t word : words) sum = std::rotl((sum ^ word) * 0x9e3779b97f4a7c15U, 29);
  return sum;
}

std::int64_t slots_within(std::int64_t file_bytes) {
  return std::max<std::int64_t>(0, (file_bytes / Catalog::kSlotBytes) - 1);
}

std::uint64_t header_check(const CatalogHeader& header) {
  const auto words = std::bit_cast<Words>(header);
  return stir(std::span(words).first(7));
}

}  // namespace

/// Held for each change to the file, so that the store's own changes hide nobody else's.
class Catalog::Writing {
 public:
  explicit Writing(Catalog& catalog) : catalog_(catalog), lock_(catalog.mutex_) {
    catalog.notice_changes();
    if (catalog.foreign_) throw Error(concat(catalog.path_.string(), " is now another store's"));
  }
  Writing(const Writing&) = delete;
  Writing& operator=(const Writing&) = delete;
  ~Writing() { catalog_.change_time_ = change_time(catalog_.file_); }

 private:
  Catalog& catalog_;
  std::scoped_lock<std::mutex> lock_;
};

Catalog::Catalog(const std::filesystem::path& folder, const Owner& owner)
    : path_(path_in(folder)),
      owner_(owner),
      lock_(path_, "KVStore: disk"),
      file_(open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, kOwnerOnly)) {
  if (!file_.valid()) fail_system(errno, "KVStore: disk: cannot open ", path_.string());
  if (!lock_.held()) {
    throw InUse(concat("KVStore: disk ", folder.string(),
                       " is in use by another store; give each its own folder"));
  }
  folder_ = FileDescriptor(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  change_time_ = change_time(file_);
  check_owner();
}

Catalog::Owner Catalog::owner_in(const std::filesystem::path& folder) {
  const auto path = path_in(folder);
  const FileDescriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid() && errno == ENOENT) return kUnknown;
  if (!file.valid()) fail_system(errno, "cannot open ", path.string());
  CatalogHeader header{};
  read_at(file, path, 0, std::as_writable_bytes(std::span(&header, 1)));
  const bool sound = header.magic == kCatalogMagic && header.check == header_check(header);
  return sound ? header.owner : kUnknown;
}

void Catalog::raise_generation(std::uint32_t generation) {
  const std::scoped_lock lock(mutex_);
  owner_.generation = generation;
  header_current_ = false;
}

bool Catalog::in_place() {
  const std::scoped_lock lock(mutex_);
  notice_changes();
  return !foreign_ && size_in_place(file_, path_) >= 0;
}

bool Catalog::intact() {
  const std::scoped_lock lock(mutex_);
  notice_changes();
  const std::int64_t bytes = size_in_place(file_, path_);
  return !altered_ && bytes >= 0 && slots_within(bytes) == std::ssize(slots_);
}

// The time alone proves nothing: touch and chmod change it too.
void Catalog::notice_changes() {
  const std::int64_t now = change_time(file_);
  if (std::exchange(change_time_, now) == now) return;
  std::vector<Slot> found(slots_within(size_in_place(file_, path_)));
  if (found.empty()) return;
  read_at(file_, path_, kSlotBytes, std::as_writable_bytes(std::span(found)));
  for (std::size_t i = 0; i < found.size(); ++i) {
    const Slot& slot = found[i];
    Slot own = i < slots_.size() ? slots_[i] : Slot{};
    own.standing = slot.standing;
    if (std::bit_cast<Words>(own) == std::bit_cast<Words>(slot)) continue;
    altered_ = true;
    foreign_ |=
        slot.blocks != 0 && slot.before <= found.size() && slot.check == check_of(slot, found);
  }
}

void Catalog::check_owner() {
  CatalogHeader header{};
  const auto bytes = read_at(file_, path_, 0, std::as_writable_bytes(std::span(&header, 1)));
  // Each slot and each record has its own check, so they are worth trying without a header.
  header_damaged_ =
      bytes > 0 && (header.magic != kCatalogMagic || header.check != header_check(header));
  if (bytes == 0 || header_damaged_) return;
  const auto origin = concat("KVStore: disk ", path_.parent_path().string(), " was written ");
  if (header.version != kCatalogVersion) {
    throw Error(concat(origin, "in version ", header.version,
                       " of the format, which this release does not know"));
  }
  if (const bool served = header.owner.sealed == kServer.sealed;
      served != (owner_.sealed == kServer.sealed)) {
    throw InvalidArgument(concat(origin, served ? "by a cache server" : "by a store of its own",
                                 "; use another folder"));
  }
  if (header.owner.sealed != owner_.sealed) {
    throw InvalidArgument(concat(origin, header.owner.sealed != 0 ? "with" : "without",
                                 " seal; use the same, or another folder"));
  }
  if (header.owner.ring != owner_.ring)
    throw AccessDenied(origin + "under another key_file; use that one, or another folder");
  if (header.owner.generation > owner_.generation) {
    throw AccessDenied(
        concat(origin, "under a later key_file, of generation ", header.owner.generation));
  }
  header_current_ = header.owner.generation == owner_.generation;
}

/// It covers the prefix's key, so a slot that has been reused is no longer anyone's prefix.
std::uint64_t Catalog::check_of(const Slot& slot, std::span<const Slot> all) {
  auto words = std::bit_cast<Words>(slot);
  words[6] = slot.before == 0 ? 0 : std::bit_cast<Words>(all[slot.before - 1])[0];
  return stir(std::span(words).first(7));
}

void Catalog::read_slots(std::int64_t most) {
  const auto listed = slots_within(static_cast<std::int64_t>(std::filesystem::file_size(path_)));
  if (listed > most) std::filesystem::resize_file(path_, (most + 1) * kSlotBytes);
  slots_.resize(std::min(listed, most));
  read_at(file_, path_, kSlotBytes, std::as_writable_bytes(std::span(slots_)));
}

Catalog::Contents Catalog::read(std::int64_t most, const DiskFiles& files) {
  const Writing writing(*this);
  const std::scoped_lock lock(retiring_);
  read_slots(most);

  // Each slot's place in the result, where it must come after its prefix.
  constexpr std::int64_t kUnseen = -3;
  constexpr std::int64_t kLeftOut = -2;
  std::vector<std::int64_t> places(slots_.size(), kUnseen);
  Contents contents{{}, header_damaged_ ? 1 : 0};
  contents.chunks.reserve(slots_.size());
  const auto usable = [&](const Slot& slot) {
    if (slot.blocks == 0 || slot.before > slots_.size()) return false;
    const bool good =
        slot.check == check_of(slot, slots_) && slot.offset < (std::uint64_t{1} << 62U) &&
        files.covered({static_cast<std::int64_t>(slot.offset), slot.blocks * kDiskBlock});
    contents.damaged += static_cast<std::int64_t>(!good);
    return good;
  };
  std::vector<std::int64_t> chain;
  for (std::int64_t start = 0; start < std::ssize(slots_); ++start) {
    // A slot counts as left out until its prefix is placed, which also ends a loop of them.
    std::int64_t at = start;
    for (; at >= 0 && places[at] == kUnseen; at = std::int64_t{slots_[at].before} - 1) {
      places[at] = kLeftOut;
      if (!usable(slots_[at])) break;
      chain.push_back(at);
    }
    for (auto before = at < 0 ? -1 : places[at]; before != kLeftOut && !chain.empty();
         chain.pop_back()) {
      const Slot& slot = slots_[chain.back()];
      contents.chunks.push_back({slot.key,
                                 before,
                                 {static_cast<std::int64_t>(slot.offset), slot.blocks * kDiskBlock},
                                 chain.back(),
                                 slot.standing});
      before = places[chain.back()] = std::ssize(contents.chunks) - 1;
    }
    chain.clear();
  }
  for (auto slot = std::ssize(slots_) - 1; slot >= 0; --slot) {
    if (places[slot] == kLeftOut) (slots_[slot].blocks == 0 ? empty_ : retired_).push_back(slot);
  }
  return contents;
}

void Catalog::write_header() {
  if (header_current_ || owner_.sealed == kUnknown.sealed) return;
  CatalogHeader header{kCatalogMagic, kCatalogVersion, owner_, 0};
  header.check = header_check(header);
  write_at(file_, path_, 0, std::as_bytes(std::span(&header, 1)));
  header_current_ = true;
}

void Catalog::write_slots(std::int64_t first, std::span<const Slot> slots) {
  write_header();
  write_at(file_, path_, (first + 1) * kSlotBytes, std::as_bytes(slots));
}

std::int64_t Catalog::add(const Key& key, std::int64_t before, Extent extent) {
  const Writing writing(*this);
  Slot slot{key,
            static_cast<std::uint64_t>(extent.offset),
            static_cast<std::uint32_t>(extent.bytes / kDiskBlock),
            static_cast<std::uint32_t>(before + 1),
            0,
            0};
  slot.check = check_of(slot, slots_);
  const std::int64_t number = empty_.empty() ? std::ssize(slots_) : empty_.back();
  write_slots(number, {&slot, 1});
  empty_.empty() ? slots_.push_back({}) : empty_.pop_back();
  slots_[number] = slot;
  return number;
}

void Catalog::write_standing(std::int64_t slot, std::uint64_t standing) {
  const Writing writing(*this);
  slots_[slot].standing = standing;
  write_slots(slot, {&slots_[slot], 1});
}

void Catalog::retire(std::int64_t slot) {
  const std::scoped_lock lock(retiring_);
  retired_.push_back(slot);
}

void Catalog::sweep() {
  const Writing writing(*this);
  std::unique_lock taking(retiring_);
  const auto retired = std::exchange(retired_, {});
  taking.unlock();
  for (const std::int64_t slot : retired) {
    slots_[slot] = {};
    empty_.push_back(slot);
  }
  // A slot that this fails to empty names a chunk of another key, which fails its check.
  for (const std::int64_t slot : retired) write_slots(slot, {&slots_[slot], 1});
}

void Catalog::write_standings(std::span<const Index::Standing> standings) {
  const Writing writing(*this);
  for (const auto& one : standings) slots_[one.tag].standing = one.standing;
  if (!slots_.empty()) write_slots(0, slots_);
}

void Catalog::clear() {
  const Writing writing(*this);
  const std::scoped_lock lock(retiring_);
  slots_.clear();
  empty_.clear();
  retired_.clear();
  header_current_ = false;
  if (ftruncate(file_.get(), 0) != 0) fail_system(errno, "cannot empty ", path_.string());
}

void Catalog::sync() {
  sync_file(file_, path_);
  fsync(folder_.get());  // For the names of new files. Not every file system needs or knows it.
}

void Catalog::close() {
  const std::scoped_lock lock(mutex_);
  lock_.release();
  file_ = FileDescriptor();
  folder_ = FileDescriptor();
}

}  // namespace tokenferry::kv
