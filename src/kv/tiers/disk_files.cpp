#include "kv/tiers/disk_files.hpp"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <iterator>
#include <string_view>
#include <utility>

#include "core/new_file.hpp"

namespace tokenferry::kv {
namespace {

constexpr std::string_view kDataStem = "tokenferry-data-";

}  // namespace

DiskFiles::DiskFiles(std::filesystem::path folder, std::int64_t file_bytes)
    : folder_(std::move(folder)), file_bytes_(file_bytes), found_(list()) {}

std::filesystem::path DiskFiles::path_of(std::int64_t number) const {
  return folder_ / concat(kDataStem, number);
}

std::map<std::int64_t, std::int64_t> DiskFiles::list() const {
  std::map<std::int64_t, std::int64_t> sizes;
  for (const auto& entry : std::filesystem::directory_iterator(folder_)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(kDataStem) || !entry.is_regular_file()) continue;
    const auto digits = std::string_view(name).substr(kDataStem.size());
    std::uint16_t number = 0;
    std::from_chars(digits.begin(), digits.end(), number);
    if (entry.path() == path_of(number))
      sizes[number] = static_cast<std::int64_t>(entry.file_size());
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

std::shared_ptr<const FileDescriptor> DiskFiles::open_file(std::int64_t number) {
  const std::scoped_lock lock(mutex_);
  if (closed_) throw Error("the store is closed");
  if (const auto known = open_.find(number); known != open_.end()) return known->second;
  const auto path = path_of(number);
  FileDescriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, kOwnerOnly));
  if (!file.valid()) fail_writing(errno, path);
  fcntl(file.get(), F_SETFL, O_DIRECT);  // A file system that refuses works all the same.
  return open_[number] = std::make_shared<FileDescriptor>(std::move(file));
}

void DiskFiles::write(std::int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const std::int64_t number = offset / file_bytes_;
    const std::int64_t own = offset % file_bytes_;
    const auto part = bytes.first(std::min(std::ssize(bytes), file_bytes_ - own));
    write_at(*open_file(number), path_of(number), own, part);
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
    if (read_at(*open_file(number), path, own, part) < std::ssize(part))
      throw Error(concat(path.string(), " has been cut short"));
    offset += std::ssize(part);
    bytes = bytes.subspan(part.size());
  }
}

void DiskFiles::sync() {
  std::unique_lock lock(mutex_);
  const auto files = open_;
  lock.unlock();
  for (const auto& [number, file] : files) sync_file(*file, path_of(number));
}

void DiskFiles::cut(std::int64_t end) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [number, size] : list()) {
    const std::int64_t kept = end - (number * file_bytes_);
    if (kept <= 0) {
      open_.erase(number);
      std::filesystem::remove(path_of(number));
    } else if (kept < size) {
      std::filesystem::resize_file(path_of(number), kept);
    }
  }
}

void DiskFiles::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  open_.clear();
}

}  // namespace tokenferry::kv
