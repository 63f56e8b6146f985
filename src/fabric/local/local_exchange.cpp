#include "fabric/local/local_exchange.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/environment.hpp"

namespace tokenferry::fabric {
namespace {

constexpr std::int64_t kAlignment = 256;
constexpr std::int64_t kMostFragments = 64;

bool contains(const auto& items, const auto& item) {
  return std::ranges::find(items, item) != items.end();
}

}  // namespace

std::int64_t LocalExchange::message_bytes(std::int64_t header_bytes) {
  return std::int64_t{sizeof(BufferDescriptor)} + header_bytes;
}

LocalExchange::LocalExchange(const char* operation, Fabric& fabric)
    : fabric_(fabric),
      backend_(fabric.backend()),
      copy_bytes_(environment::copy_bytes()),
      outbound_(backend_.make_stream()),
      inbound_(backend_.make_stream()) {
  if (backend_.queues() && fabric.has_neighbours()) fabric.share_flags(operation);
}

LocalExchange::~LocalExchange() {
  for (const BufferSlot& buffer : buffers_) {
    for (const auto& window : buffer.windows) fabric_.retire(window);
  }
  for (const auto& [key, window] : mapped_) {
    if (key[0] == fabric_.rank()) fabric_.retire(window);
  }
}

bool LocalExchange::prefers_copies(std::int64_t bytes, bool overlapped) const {
  return backend_.queues() && fabric_.has_neighbours() && bytes >= copy_bytes_ &&
         (overlapped || fabric_.kind() == Window::Kind::host);
}

bool LocalExchange::staged(const BufferSlot& buffer) const {
  return buffer.descriptor.by_copies && fabric_.kind() == Window::Kind::host;
}

BufferSlot& LocalExchange::claim(bool by_copies) {
  const auto free = std::ranges::find_if(buffers_, [](auto& one) { return !one.open && one.read; });
  const auto index = static_cast<int>(free - buffers_.begin());
  BufferSlot& buffer = free == buffers_.end() ? buffers_.emplace_back() : *free;
  for (auto* event : {&buffer.filled, &buffer.copied_out, &buffer.arrived}) {
    if (!*event) *event = backend_.make_event();
  }
  buffer.index = index;
  buffer.descriptor = {.buffer = index, .by_copies = by_copies};
  buffer.descriptors.clear();
  buffer.awaited.clear();
  buffer.inbound = false;
  return buffer;
}

std::byte* LocalExchange::reserve(device::Scratch& scratch, std::int64_t bytes, Stream stream) {
  const std::int64_t before = scratch.bytes();
  if (before > 0 && !scratch.holds(bytes)) {
    backend_.finish(stream, fabric_.device_timeout());
    const std::scoped_lock lock(outgrown_mutex_);
    outgrown_.push_back(std::exchange(scratch, {}));
  }
  auto* memory = scratch.reserve<std::byte>(backend_, bytes);
  bytes_ += scratch.bytes() - before;
  return memory;
}

Space LocalExchange::grow(BufferSlot& buffer, WindowRole role, std::int64_t metadata_bytes,
                          std::int64_t row_bytes) {
  const auto which = static_cast<int>(role);
  const std::int64_t rows_at = round_up(metadata_bytes, kAlignment);
  auto& window = buffer.windows[which];
  if (!window || window->bytes() < rows_at + row_bytes) {
    const std::int64_t before = window ? window->bytes() : 0;
    window =
        Window::create(backend_, fabric_.kind(), device::with_headroom(rows_at + row_bytes + 1));
    bytes_ += window->bytes() - before;
  }
  buffer.descriptor.windows[which] = window->handle();
  buffer.descriptor.rows_at[which] = rows_at;
  return {window->data(), window->data() + rows_at};
}

Space LocalExchange::outbox(BufferSlot& buffer, std::int64_t metadata_bytes, std::int64_t row_bytes,
                            Stream stream) {
  if (fabric_.hosts().ranks() == 1) return {};
  Space space = grow(buffer, WindowRole::own, metadata_bytes, row_bytes);
  // Metadata always goes straight to the window, so it is whole even if its rank is then lost.
  if (staged(buffer)) space.rows = reserve(buffer.staging, row_bytes, stream);
  return space;
}

Space LocalExchange::receive_space(BufferSlot& buffer, std::int64_t metadata_bytes,
                                   std::int64_t row_bytes) {
  return grow(buffer, WindowRole::received, metadata_bytes, row_bytes);
}

void LocalExchange::post(BufferSlot& buffer, Stream stream) {
  for (const BufferSlot& other : buffers_) {
    if (other.open) buffer.descriptor.open.at(buffer.descriptor.open_count++) = other.number;
  }
  buffer.number = ++exchanges_;
  buffer.open = true;
  buffer.read = !fabric_.has_neighbours();
  if (auto* flags = fabric_.flags()) flags->signal(kOutboxFilled, buffer.number, stream);
  backend_.record(buffer.filled, stream);
}

void LocalExchange::copy_out(BufferSlot& buffer, std::int64_t row_bytes) {
  if (!staged(buffer)) return;
  // Neighbours fetch one fragment while the next leaves, which keeps a link busy both ways.
  const std::int64_t fragment =
      round_up(std::max(copy_bytes_, (row_bytes / kMostFragments) + 1), kAlignment);
  buffer.descriptor.fragment_bytes = fragment;
  buffer.descriptor.first_fragment = fragments_;
  const Stream stream{outbound_.get()};
  std::byte* rows = buffer.windows[0]->data() + buffer.descriptor.rows_at[0];
  backend_.wait(stream, buffer.filled);
  for (std::int64_t at = 0; at < row_bytes; at += fragment) {
    backend_.copy_one({rows + at, buffer.staging.data() + at, std::min(fragment, row_bytes - at)},
                      stream);
    fabric_.flags()->signal(kCopiedOut, ++fragments_, stream);
  }
  backend_.record(buffer.copied_out, stream);
}

void LocalExchange::all_gather(const char* operation, BufferSlot& buffer,
                               std::span<const std::byte> header, std::span<std::byte> headers,
                               const std::function<void()>& on_delay) {
  const auto& hosts = fabric_.hosts();
  const std::size_t size = sizeof(BufferDescriptor) + header.size();
  gathered_.resize(size * (hosts.ranks() + 1));
  const auto mine = std::span(gathered_).last(size);
  std::memcpy(mine.data(), &buffer.descriptor, sizeof(BufferDescriptor));
  std::memcpy(mine.data() + sizeof(BufferDescriptor), header.data(), header.size());
  fabric_.gather(operation, mine, gathered_, on_delay);
  buffer.descriptors.resize(hosts.ranks());
  for (const int rank : hosts.around(fabric_.rank())) {
    const auto message = std::span(gathered_).subspan(rank * size, size);
    std::memcpy(&buffer.descriptors[rank], message.data(), sizeof(BufferDescriptor));
    std::memcpy(&headers[rank * header.size()], message.data() + sizeof(BufferDescriptor),
                header.size());
  }
  map_new_windows(operation, buffer, on_delay);
}

void LocalExchange::map_new_windows(const char* operation, BufferSlot& buffer,
                                    const std::function<void()>& on_delay) {
  std::vector<std::pair<std::array<int, 3>, Window::Handle>> fresh;
  for (const int rank : fabric_.hosts().around(fabric_.rank())) {
    for (const int role : {0, 1}) {
      const Window::Handle& handle = buffer.descriptors[rank].windows[role];
      const std::array key{rank, buffer.descriptors[rank].buffer, role};
      if (handle.serial == 0) continue;
      const auto& known = mapped_[key];
      if (!known || known->handle().serial != handle.serial) fresh.emplace_back(key, handle);
    }
  }
  if (fresh.empty()) return;
  backend_.finish(buffer.filled,
                  fabric_.device_timeout());  // It has left the windows they replace.
  for (const auto& [key, handle] : fresh) {
    if (key[0] == fabric_.rank()) continue;
    mapped_[key].reset();
    mapped_[key] = fabric_.map(operation, key[0], handle);
  }
  // Every neighbour saw the same handles and so comes here. Afterwards an old window can be freed,
  // and the owner of a new one may exit.
  fabric_.gather(operation, {}, {}, on_delay);
  for (const auto& [key, handle] : fresh) {
    if (key[0] == fabric_.rank()) mapped_[key] = buffer.windows[key[2]];
  }
}

Stream LocalExchange::inbound(BufferSlot& buffer) {
  const Stream stream{inbound_.get()};
  if (!std::exchange(buffer.inbound, true)) backend_.wait(stream, buffer.filled);
  return stream;
}

std::vector<const std::byte*> LocalExchange::fetch(BufferSlot& buffer,
                                                   std::span<const Range> ranges) {
  const auto copied = [&](const Range& range) {
    const int chooser = range.role == WindowRole::own ? range.rank : fabric_.rank();
    return range.bytes > 0 && buffer.descriptors[chooser].by_copies;
  };
  std::int64_t bytes = 0;
  for (const Range& range : ranges) bytes += copied(range) ? round_up(range.bytes, kAlignment) : 0;
  std::byte* to = bytes > 0 ? reserve(buffer.inbox, bytes, inbound(buffer)) : nullptr;

  std::vector<const std::byte*> addresses;
  for (const Range& range : ranges) {
    addresses.push_back(nullptr);
    if (range.bytes == 0) continue;
    const BufferDescriptor& descriptor = buffer.descriptors[range.rank];
    const auto role = static_cast<int>(range.role);
    const std::byte* from = mapped_.at({range.rank, descriptor.buffer, role})->data() + range.at +
                            (range.region == Region::rows ? descriptor.rows_at[role] : 0);
    addresses.back() = copied(range) ? to : from;
    if (!copied(range)) continue;
    if (range.role == WindowRole::own && !contains(buffer.awaited, range.rank)) {
      fabric_.flags()->await(range.rank, kOutboxFilled, buffer.number, inbound(buffer));
      buffer.awaited.push_back(range.rank);
    }
    copy_in(buffer, range, {to, from, range.bytes});
    to += round_up(range.bytes, kAlignment);
  }
  return addresses;
}

void LocalExchange::copy_in(const BufferSlot& buffer, const Range& range,
                            const device::Copy& whole) {
  const Stream stream{inbound_.get()};
  const BufferDescriptor& descriptor = buffer.descriptors[range.rank];
  if (descriptor.fragment_bytes == 0 || range.role != WindowRole::own ||
      range.region != Region::rows) {
    backend_.copy_one(whole, stream);
    return;
  }
  for (std::int64_t done = 0; done < whole.bytes;) {
    const std::int64_t fragments = ((range.at + done) / descriptor.fragment_bytes) + 1;
    const std::int64_t end =
        std::min(whole.bytes, (fragments * descriptor.fragment_bytes) - range.at);
    fabric_.flags()->await(range.rank, kCopiedOut,
                           descriptor.first_fragment + static_cast<std::uint32_t>(fragments),
                           stream);
    backend_.copy_one({static_cast<std::byte*>(whole.to) + done,
                       static_cast<const std::byte*>(whole.from) + done, end - done},
                      stream);
    done = end;
  }
}

void LocalExchange::await_neighbours(BufferSlot& buffer, Stream stream) {
  auto* flags = fabric_.flags();
  if (flags == nullptr) return;
  for (const int rank : fabric_.hosts().around(fabric_.rank())) {
    if (rank == fabric_.rank() || contains(buffer.awaited, rank)) continue;
    flags->await(rank, kOutboxFilled, buffer.number, stream);
    buffer.awaited.push_back(rank);
  }
}

void LocalExchange::mark_ready(BufferSlot& buffer) {
  if (buffer.inbound) backend_.record(buffer.arrived, {inbound_.get()});
  std::vector<device::Scratch> outgrown;
  const std::scoped_lock lock(outgrown_mutex_);
  outgrown.swap(outgrown_);
}

void LocalExchange::wait(BufferSlot& buffer, Stream stream) {
  if (buffer.inbound) backend_.wait(stream, buffer.arrived);
  if (staged(buffer)) backend_.wait(stream, buffer.copied_out);
  await_neighbours(buffer, stream);
}

void LocalExchange::release(BufferSlot& buffer) {
  buffer.open = false;
  for (BufferSlot& other : buffers_) {
    if (other.read || reached(other.number, buffer.number)) continue;
    other.read = std::ranges::none_of(fabric_.hosts().around(fabric_.rank()), [&](int rank) {
      const BufferDescriptor& descriptor = buffer.descriptors[rank];
      return contains(std::span(descriptor.open).first(descriptor.open_count), other.number);
    });
  }
}

void LocalExchange::drain() {
  backend_.finish(Stream{outbound_.get()}, fabric_.device_timeout());
  backend_.finish(Stream{inbound_.get()}, fabric_.device_timeout());
}

}  // namespace tokenferry::fabric
