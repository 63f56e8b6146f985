#include "fabric/network/wire.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "fabric/network/ucx/link.hpp"

namespace tokenferry::fabric {
namespace {

/// Parts of the same ranks and sizes, side by side from `start`.
std::vector<Part> laid_out(std::span<const Part> parts, std::byte* start) {
  std::vector<Part> staged;
  staged.reserve(parts.size());
  for (const auto& [rank, bytes] : parts) {
    staged.push_back({rank, {start, bytes.size()}});
    start += bytes.size();
  }
  return staged;
}

void copy(device::Backend& backend, std::span<std::byte> to, std::span<const std::byte> from,
          Stream stream) {
  if (!to.empty()) backend.copy_one({to.data(), from.data(), std::ssize(to)}, stream);
}

}  // namespace

std::size_t bytes_in(std::span<const Part> parts) {
  std::size_t bytes = 0;
  for (const Part& part : parts) bytes += part.bytes.size();
  return bytes;
}

std::array<std::vector<Part>, 2> all_gather_parts(int self, std::span<const std::byte> mine,
                                                  std::span<std::byte> all) {
  const auto part_of = [&](int rank) { return all.subspan(rank * mine.size(), mine.size()); };
  if (part_of(self).data() != mine.data()) std::ranges::copy(mine, part_of(self).begin());
  std::array<std::vector<Part>, 2> parts;
  for (int rank = 0; rank * mine.size() < all.size(); ++rank) {
    if (rank == self) continue;
    parts[0].push_back({rank, part_of(self)});
    parts[1].push_back({rank, part_of(rank)});
  }
  return parts;
}

Wire::Wire(const char* operation, std::shared_ptr<Collective> collective, device::Backend& backend,
           Seconds timeout)
    : collective_(std::move(collective)),
      backend_(backend),
      timeout_(timeout),
      rank_(collective_->rank()),
      size_(collective_->size()),
      is_ucx_(link() != nullptr),
      stream_(backend.make_stream()),
      event_(backend.make_event()),
      pinned_(backend, MemoryKind::host),
      on_device_(backend, MemoryKind::device) {
  if (size_ == 1 || collective_->connect() == DeviceKind::cpu) return;
  memory_kind_ = MemoryKind::device;
  if (backend.shares_host_memory()) {
    close();
    refuse(operation, "a collective that carries only GPU memory needs rows on a GPU, and a group",
           " that is not static");
  }
}

ucx::Link* Wire::link() const { return dynamic_cast<ucx::Link*>(collective_.get()); }

/// The parts may lie in memory that the exception is about to free.
void Wire::or_close(const std::function<void()>& call) {
  try {
    call();
  } catch (...) {
    close();
    throw;
  }
}

void Wire::post(std::span<const Part> sends, std::span<const Part> receives, Stream stream) {
  or_close([&] { collective_->start_all_to_all(sends, receives, stream); });
  count(sends);
}

void Wire::count(std::span<const Part> sends) {
  sent_ += static_cast<std::int64_t>(bytes_in(sends));
}

void Wire::finish() {
  or_close([&] { collective_->finish_all_to_all(); });
}

void Wire::start(std::span<const Part> sends, std::span<const Part> receives, Stream stream) {
  if (takes_host_memory()) drain(stream);
  post(sends, receives, stream);
}

void Wire::move_rows(std::span<const Part> sends, std::span<const Part> receives, Stream stream) {
  if (sends.empty() && receives.empty()) return;
  if (memory_kind_ == MemoryKind::device || backend_.shares_host_memory()) {
    start(sends, receives, stream);
    finish();
    return;
  }
  std::byte* staging = pinned_.reserve(bytes_in(sends) + bytes_in(receives)).data();
  const auto out = laid_out(sends, staging);
  const auto in = laid_out(receives, staging + bytes_in(sends));
  for (std::size_t i = 0; i < out.size(); ++i) copy(backend_, out[i].bytes, sends[i].bytes, stream);
  start(out, in, stream);
  finish();
  for (std::size_t i = 0; i < in.size(); ++i)
    copy(backend_, receives[i].bytes, in[i].bytes, stream);
  drain(stream);
}

void Wire::move_control(std::span<const Part> sends, std::span<const Part> receives) {
  if (sends.empty() && receives.empty()) return;
  if (takes_host_memory()) {
    post(sends, receives, {});
    finish();
    return;
  }
  const Stream stream{stream_.get()};
  const std::size_t out_bytes = bytes_in(sends);
  const auto pinned = pinned_.reserve(out_bytes + bytes_in(receives));
  const auto carried = on_device_.reserve(pinned.size());
  std::byte* next = pinned.data();
  for (const Part& part : sends) next = std::ranges::copy(part.bytes, next).out;
  copy(backend_, carried.first(out_bytes), pinned, stream);
  post(laid_out(sends, carried.data()), laid_out(receives, carried.data() + out_bytes), stream);
  finish();
  copy(backend_, pinned.subspan(out_bytes), carried.subspan(out_bytes), stream);
  drain(stream);
  for (const Part& part : receives) {
    std::copy_n(next, part.bytes.size(), part.bytes.data());
    next += part.bytes.size();
  }
}

void Wire::start_control(std::vector<Part> sends, std::vector<Part> receives) {
  control_ = {std::move(sends), std::move(receives)};
  if (is_ucx_) {
    or_close([&] { link()->start_any_size(control_[0], control_[1]); });
    count(control_[0]);
  } else if (takes_host_memory()) {
    post(control_[0], control_[1], {});
  }
}

std::size_t Wire::last_size(int rank) const { return link()->last_size(rank); }

void Wire::progress() {
  if (ucx::Link* open = link()) open->progress();
}

void Wire::finish_control() {
  takes_host_memory() ? finish() : move_control(control_[0], control_[1]);
}

void Wire::drain(Stream stream) {
  backend_.record(event_, stream);
  backend_.finish(event_, timeout_);
}

void Wire::free_staging() {
  pinned_ = {backend_, MemoryKind::host};
  on_device_ = {backend_, MemoryKind::device};
}

void Wire::close() {
  if (const auto collective = std::exchange(collective_, nullptr)) collective->disconnect();
}

}  // namespace tokenferry::fabric
