#include "stand_in/memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>

#include "core/check.hpp"
#include "stand_in/ptx.hpp"

namespace tokenferry::stand_in {
namespace {

constexpr std::size_t kPage = 4096;
constexpr std::align_val_t kAlignment{256};

// Filling all of a large allocation would take most of a test's time.
void spoil(const Region& region) {
  std::fill_n(region.data, std::min<std::size_t>(region.bytes, 1 << 20), kRubbish);
}

}  // namespace

Region& Memory::add(Region region) {
  if (region.address == 0) {
    region.address =
        base_of(Space::device) + used_ + (reinterpret_cast<std::uint64_t>(region.data) % kPage);
    used_ += ((region.bytes / kPage) + 256) * kPage;
  }
  const std::uint64_t address = region.address;
  return regions_[address] = std::move(region);
}

Region& Memory::map_file(Region::Kind kind, int gpu, int file, std::size_t bytes) {
  void* data = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (data == MAP_FAILED) throw Fault("the stand-in cannot map memory");
  return add({kind, 0, bytes, static_cast<std::byte*>(data), gpu, file,
              std::shared_ptr<void>(data, [=](void* mapped) {
                munmap(mapped, bytes + 1);
                close(file);
              })});
}

Region& Memory::allocate_device(int gpu, std::size_t bytes) {
  const int file = memfd_create("device memory", MFD_CLOEXEC);
  if (ftruncate(file, static_cast<off_t>(bytes)) != 0) throw Fault("the stand-in has no memory");
  Region& region = map_file(Region::device, gpu, file, bytes);
  spoil(region);
  return region;
}

Region* Memory::import(int gpu, const Handle& handle) {
  const std::string path = concat("/proc/", handle.process, "/fd/", handle.file);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  return file < 0 ? nullptr : &map_file(Region::imported, gpu, file, handle.bytes);
}

Region& Memory::allocate_host(Region::Kind kind, std::size_t bytes) {
  // One byte more, so that no region starts where another ends.
  void* data = operator new(bytes + 1, kAlignment);
  Region& region = add(
      {kind, reinterpret_cast<std::uint64_t>(data), bytes, static_cast<std::byte*>(data), -1, -1,
       std::shared_ptr<void>(data, [](void* owned) { operator delete(owned, kAlignment); })});
  spoil(region);
  return region;
}

Region* Memory::register_host(void* host, std::size_t bytes) {
  auto* data = static_cast<std::byte*>(host);
  for (const auto& [address, other] : regions_) {
    if (other.kind == Region::pinned && data < other.data + other.bytes &&
        other.data < data + bytes)
      return nullptr;
  }
  return &add({Region::pinned, 0, bytes, data});
}

Region* Memory::registered(const void* host) {
  for (auto& [address, region] : regions_) {
    if (!region.owner && host >= region.data && host < region.data + region.bytes) return &region;
  }
  return nullptr;
}

Region* Memory::find(std::uint64_t address) {
  auto after = regions_.upper_bound(address);
  if (after == regions_.begin()) return nullptr;
  Region& region = (--after)->second;
  return region.holds(address, 0) ? &region : nullptr;
}

const Region& Memory::reach(std::uint64_t address, std::size_t bytes, int gpu) {
  const Region* region = find(address);
  if (region == nullptr || !region->holds(address, bytes)) {
    throw Fault(address >= base_of(Space::device) || region != nullptr
                    ? "an access outside any allocation"
                    : "an access to an address of the host's");
  }
  if (region->gpu >= 0 && region->gpu != gpu && !peers.contains({gpu, region->gpu})) {
    throw Fault(concat("an access to the memory of GPU ", region->gpu, " without peer access"));
  }
  return *region;
}

std::byte* Memory::locate(const void* address, std::size_t bytes) {
  const auto number = reinterpret_cast<std::uint64_t>(address);
  const Region* region = find(number);
  if (region == nullptr && number < base_of(Space::device)) {
    return static_cast<std::byte*>(const_cast<void*>(address));
  }
  if (region == nullptr || !region->holds(number, bytes)) {
    throw Fault("a copy is not within one allocation or pin");
  }
  return region->data + (number - region->address);
}

std::int64_t Memory::allocated(int gpu) const {
  std::size_t bytes = 0;
  for (const auto& [address, region] : regions_) {
    if (region.kind == Region::device && region.gpu == gpu) bytes += region.bytes;
  }
  return static_cast<std::int64_t>(bytes);
}

}  // namespace tokenferry::stand_in
