// For a build without nvcc, whose tests use no GPU but may keep tensors in `Vector`s.
#include <cstring>
#include <new>
#include <stdexcept>

#include "stand_in/stand_in.hpp"

namespace tokenferry::stand_in {
namespace {

constexpr std::align_val_t kAlignment{256};

[[noreturn]] void absent() { throw std::logic_error("a test with a GPU lacks Gpu in its name"); }

}  // namespace

void* allocate_managed(std::size_t bytes) {
  return std::memset(operator new(bytes, kAlignment), 0x7b, bytes);
}

void free_managed(void* data) noexcept { operator delete(data, kAlignment); }
std::vector<std::string> take_faults() { absent(); }

// NOLINTBEGIN(readability-convert-member-functions-to-static,readability-named-parameter,performance-*)
Stream Gpu::new_stream() const { absent(); }
void Gpu::enqueue(Stream, std::function<void()>) const { absent(); }
void Gpu::synchronize(Stream) const { absent(); }
Graph Gpu::capture(Stream, const std::function<void()>&) const { absent(); }
void Gpu::replay(const Graph&, Stream) const { absent(); }
void copy_now(void*, const void*, std::size_t) { absent(); }
void Gpu::stall(bool) const { absent(); }
void Gpu::occupy(bool) const { absent(); }
void Gpu::run_on_demand(bool) const { absent(); }
void Gpu::fail_copy(int) const { absent(); }
void Gpu::allow_peer_access(bool) const { absent(); }
void Gpu::limit_memory(std::int64_t) const { absent(); }
Counts Gpu::take_counts() const { absent(); }
// NOLINTEND(readability-convert-member-functions-to-static,readability-named-parameter,performance-*)

}  // namespace tokenferry::stand_in
