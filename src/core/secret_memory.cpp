#include "core/secret_memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <memory_resource>
#include <mutex>
#include <new>

#include "core/fork_guard.hpp"

namespace tokenferry {
namespace {

constexpr std::size_t kSecretAlignment = 64;

/// Whole pages, which is the widest bound that the pool below asks for.
class SecretPages final : public std::pmr::memory_resource {
  void* do_allocate(std::size_t bytes, std::size_t /*alignment*/) override {
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
    hide_from_dumps(data, bytes);
    mlock(data, bytes);  // `doctor` warns where this can fail and the host has swap.
    return data;
  }
  void do_deallocate(void* data, std::size_t bytes, std::size_t /*alignment*/) override {
    munmap(data, bytes);
  }
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }
};

// OpenSSL's secure heap would do, but it has one fixed size, and is the whole program's to set up.
struct SecretHeap {
  std::mutex mutex;
  SecretPages pages;
  std::pmr::unsynchronized_pool_resource pool{{.largest_required_pool_block = 4096}, &pages};
};

SecretHeap& secret_heap() {
  // It is never destroyed, since static objects may hold keys.
  static auto* const heap = new SecretHeap;
  return *heap;
}

/// A pool's blocks lie at multiples of their size.
std::size_t in_whole_lines(std::size_t bytes) {
  return (bytes + kSecretAlignment - 1) / kSecretAlignment * kSecretAlignment;
}

}  // namespace

void* allocate_secret(std::size_t bytes) {
  const ForkGuard guard;
  SecretHeap& heap = secret_heap();
  const std::scoped_lock lock(heap.mutex);
  return heap.pool.allocate(in_whole_lines(bytes), kSecretAlignment);
}

void free_secret(void* data, std::size_t bytes) noexcept {
  explicit_bzero(data, bytes);
  const ForkGuard guard;
  SecretHeap& heap = secret_heap();
  const std::scoped_lock lock(heap.mutex);
  heap.pool.deallocate(data, in_whole_lines(bytes), kSecretAlignment);
}

void hide_from_dumps(void* data, std::size_t bytes) {
  const auto lead = reinterpret_cast<std::uintptr_t>(data) % sysconf(_SC_PAGESIZE);
  madvise(static_cast<std::byte*>(data) - lead, lead + bytes, MADV_DONTDUMP);
}

// The sanitizer would move the array off the real stack.
[[gnu::noinline, gnu::no_sanitize_address]] void wipe_stack() noexcept {
  std::array<std::byte, std::size_t{16} << 10> below;
  explicit_bzero(below.data(), below.size());
}

}  // namespace tokenferry
