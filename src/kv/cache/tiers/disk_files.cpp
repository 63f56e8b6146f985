#include "kv/cache/tiers/disk_files.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <iterator>
#include <optional>
#include <string_view>
#include <utility>

#include "core/host_device.hpp"
#include "core/new_file.hpp"
#include "device/host_memory.hpp"

namespace tokenferry::kv {
namespace {

constexpr std::string_view kDataStem = "tokenferry-data-";

std::optional<std::int64_t> data_file_number(const std::filesystem::path& path) {
  const std::string name = path.filename();
  if (!name.starts_with(kDataStem)) return std::nullopt;
  const auto digits = std::string_view(name).substr(kDataStem.size());
  std::uint16_t number = 0;
  std::from_chars(digits.begin(), digits.end(), number);
  if (name != concat(kDataStem, number)) return std::nullopt;
  return number;
}

}  // namespace

DiskFiles::DiskFiles(std::filesystem::path folder, std::int64_t file_bytes)
    : folder_(std::move(folder)),
      file_bytes_(file_bytes),
      found_(list()),
      directory_(open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {
  if (!directory_.valid()) fail_system(errno, "cannot open ", folder_.string());
  for (const auto& [number, size] : found_) files_[number].bytes = size;
}

bool DiskFiles::is_data_file(const std::filesystem::path& path) {
  return data_file_number(path).has_value();
}

std::filesystem::path DiskFiles::path_of(std::int64_t number) const {
  return folder_ / concat(kDataStem, number);
}

std::map<std::int64_t, std::int64_t> DiskFiles::list() const {
  std::map<std::int64_t, std::int64_t> sizes;
  for (const auto& entry : std::filesystem::directory_iterator(folder_)) {
    if (const auto number = data_file_number(entry.path()); number && entry.is_regular_file())
      sizes[*number] = static_cast<std::int64_t>(entry.file_size());
  }
  return sizes;
}

std::int64_t DiskFiles::bytes_found() const {
  std::int64_t bytes = 0;
  for (const auto& [number, size] : found_) bytes += size;
  return bytes;
}

bool DiskFiles::covered(Extent extent) const {
  const std::int64_t end = extent.offset + extent.bytes;
  for (auto number = extent.offset / file_bytes_; number * file_bytes_ < end; ++number) {
    const auto file = found_.find(number);
    if (file == found_.end() || file->second < std::min(file_bytes_, end - (number * file_bytes_)))
      return false;
  }
  return true;
}

bool DiskFiles::intact() {
  std::unique_lock lock(mutex_);
  const auto files = files_;
  lock.unlock();
  return std::ranges::all_of(files, [this](const auto& numbered) {
    const auto& [number, file] = numbered;
    const auto path = path_of(number);
    if (file.descriptor) return size_in_place(*file.descriptor, path) >= file.bytes;
    struct stat status{};
    return stat(path.c_str(), &status) == 0 && status.st_size >= file.bytes;
  });
}

std::shared_ptr<const FileDescriptor> DiskFiles::open_file(std::int64_t number, int flags) {
  const std::scoped_lock lock(mutex_);
  if (closed_) throw Error("the store is closed");
  const auto known = files_.find(number);
  if (known != files_.end() && known->second.descriptor) return known->second.descriptor;
  const auto path = path_of(number);
  FileDescriptor file(
      openat(directory_.get(), path.filename().c_str(), O_RDWR | O_CLOEXEC | flags, kOwnerOnly));
  if (!file.valid() && flags == 0) fail_system(errno, "cannot open ", path.string());
  if (!file.valid()) fail_writing(errno, path);
  fcntl(file.get(), F_SETFL, O_DIRECT);  // A file system that refuses works all the same.
  return files_[number].descriptor = std::make_shared<FileDescriptor>(std::move(file));
}

void DiskFiles::write(std::int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const std::int64_t number = offset / file_bytes_;
    const std::int64_t own = offset % file_bytes_;
    const auto part = bytes.first(std::min(std::ssize(bytes), file_bytes_ - own));
    write_at(*open_file(number, O_CREAT), path_of(number), own, part);
    const std::scoped_lock lock(mutex_);
    files_[number].bytes = std::max(files_[number].bytes, own + std::ssize(part));
    offset += std::ssize(part);
    bytes = bytes.subspan(part.size());
  }
}

void DiskFiles::read(std::int64_t offset, std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    const std::int64_t number = offset / file_bytes_;
    const std::int64_t own = offset % file_bytes_;
    const auto part = bytes.first(std::min(std::ssize(bytes), file_bytes_ - own));
    const auto path = path_of(number);
    if (read_at(*open_file(number, 0), path, own, part) < std::ssize(part))
      throw Error(concat(path.string(), " has been cut short"));
    offset += std::ssize(part);
    bytes = bytes.subspan(part.size());
  }
}

std::vector<std::string> DiskFiles::wipe(std::span<const Extent> extents) {
  std::unique_lock lock(mutex_);
  const auto files = files_;
  lock.unlock();
  std::vector<std::string> causes;
  for (const auto& numbered : files) {
    const std::int64_t number = numbered.first;
    const auto attempt = [&, earlier = causes.size()](const auto& action) {
      try {
        action();
      } catch (const Error& error) {
        if (causes.size() == earlier) causes.emplace_back(error.what());
      }
    };
    for (const Extent extent : extents)
      attempt([&] { wipe_in(number, numbered.second.bytes, extent); });
    attempt([&] { sync_file(*open_file(number, 0), path_of(number)); });
  }
  return causes;
}

void DiskFiles::wipe_in(std::int64_t number, std::int64_t bytes, Extent extent) {
  constexpr std::int64_t kZeroBytes = 2 << 20;
  const std::int64_t own = extent.offset - (number * file_bytes_);
  if (own >= file_bytes_ || own + extent.bytes <= 0) return;
  const auto path = path_of(number);
  const auto descriptor = open_file(number, 0);
  // A write that failed may have left more than `bytes`.
  const std::int64_t size = std::max(bytes, size_in_place(*descriptor, path));
  const std::int64_t first = std::max<std::int64_t>(own, 0);
  const std::int64_t end = std::min(own + extent.bytes, round_up(size, kDiskBlock));
  const int punch = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
  if (first >= end || fallocate(descriptor->get(), punch, first, end - first) == 0) return;
  if (errno != EOPNOTSUPP) fail_writing(errno, path);
  const auto zeros = device::map_private(kZeroBytes);
  for (auto at = first; at < end; at += kZeroBytes)
    write_at(*descriptor, path, at, std::span(zeros.get(), std::min(kZeroBytes, end - at)));
}

void DiskFiles::sync() {
  std::unique_lock lock(mutex_);
  const auto files = files_;
  lock.unlock();
  for (const auto& [number, file] : files) {
    if (file.descriptor) sync_file(*file.descriptor, path_of(number));
  }
}

void DiskFiles::cut(std::int64_t end) {
  std::unique_lock lock(mutex_);
  const auto files = files_;
  lock.unlock();
  for (const auto& [number, file] : files) {
    const auto path = path_of(number);
    const std::int64_t kept = end - (number * file_bytes_);
    if (kept <= 0) {
      if (unlinkat(directory_.get(), path.filename().c_str(), 0) != 0 && errno != ENOENT)
        fail_system(errno, "cannot remove ", path.string());
      const std::scoped_lock erasing(mutex_);
      files_.erase(number);
    } else if (kept < file.bytes) {
      if (ftruncate(open_file(number, 0)->get(), kept) != 0) fail_writing(errno, path);
      const std::scoped_lock shrinking(mutex_);
      files_[number].bytes = kept;
    }
  }
}

void DiskFiles::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  files_.clear();
  directory_ = FileDescriptor();
}

}  // namespace tokenferry::kv
