#include "fabric/harbour.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/environment.hpp"

namespace tokenferry::fabric {
namespace {

constexpr std::int64_t kAlignment = 256;
constexpr std::int64_t kMostPieces = 64;

bool contains(const auto& items, const auto& item) {
  return std::ranges::find(items, item) != items.end();
}

}  // namespace

std::int64_t Harbour::mail_bytes(std::int64_t note_bytes) {
  return std::int64_t{sizeof(Letter)} + note_bytes;
}

Harbour::Harbour(const char* operation, Fabric& fabric)
    : fabric_(fabric),
      backend_(fabric.backend()),
      copy_bytes_(environment::copy_bytes()),
      outbound_(backend_.make_stream()),
      inbound_(backend_.make_stream()) {
  if (backend_.queues() && fabric.has_neighbours()) fabric.share_flags(operation);
}

Harbour::~Harbour() {
  for (const Berth& berth : berths_) {
    for (const auto& window : berth.windows) fabric_.retire(window);
  }
  for (const auto& [key, window] : mapped_) {
    if (key[0] == fabric_.rank()) fabric_.retire(window);
  }
}

bool Harbour::prefers_copies(std::int64_t bytes, bool overlapped) const {
  return backend_.queues() && fabric_.has_neighbours() && bytes >= copy_bytes_ &&
         (overlapped || fabric_.kind() == Window::Kind::host);
}

bool Harbour::staged(const Berth& berth) const {
  return berth.letter.by_copies && fabric_.kind() == Window::Kind::host;
}

Berth& Harbour::claim(bool by_copies) {
  const auto free = std::ranges::find_if(berths_, [](auto& one) { return !one.open && one.read; });
  const auto index = static_cast<int>(free - berths_.begin());
  Berth& berth = free == berths_.end() ? berths_.emplace_back() : *free;
  for (auto* event : {&berth.packed, &berth.shipped, &berth.arrived}) {
    if (!*event) *event = backend_.make_event();
  }
  berth.index = index;
  berth.letter = {.berth = index, .by_copies = by_copies};
  berth.letters.clear();
  berth.awaited.clear();
  berth.inbound = false;
  return berth;
}

std::byte* Harbour::reserve(device::Scratch& scratch, std::int64_t bytes, Stream stream) {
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

Space Harbour::grow(Berth& berth, Hold hold, std::int64_t header_bytes, std::int64_t row_bytes) {
  const auto which = static_cast<int>(hold);
  const std::int64_t rows_at = round_up(header_bytes, kAlignment);
  auto& window = berth.windows[which];
  if (!window || window->bytes() < rows_at + row_bytes) {
    const std::int64_t before = window ? window->bytes() : 0;
    window =
        Window::create(backend_, fabric_.kind(), device::with_headroom(rows_at + row_bytes + 1));
    bytes_ += window->bytes() - before;
  }
  berth.letter.windows[which] = window->handle();
  berth.letter.rows_at[which] = rows_at;
  return {window->data(), window->data() + rows_at};
}

Space Harbour::load(Berth& berth, std::int64_t header_bytes, std::int64_t row_bytes,
                    Stream stream) {
  if (fabric_.hosts().ranks() == 1) return {};
  Space space = grow(berth, Hold::own, header_bytes, row_bytes);
  // A header always goes straight to the window, so it is whole even if its rank is then lost.
  if (staged(berth)) space.rows = reserve(berth.staging, row_bytes, stream);
  return space;
}

Space Harbour::relay(Berth& berth, std::int64_t header_bytes, std::int64_t row_bytes) {
  return grow(berth, Hold::relayed, header_bytes, row_bytes);
}

void Harbour::depart(Berth& berth, Stream stream) {
  for (const Berth& other : berths_) {
    if (other.open) berth.letter.open.at(berth.letter.open_count++) = other.number;
  }
  berth.number = ++exchanges_;
  berth.open = true;
  berth.read = !fabric_.has_neighbours();
  if (auto* flags = fabric_.flags()) flags->signal(kPacked, berth.number, stream);
  backend_.record(berth.packed, stream);
}

void Harbour::ship(Berth& berth, std::int64_t row_bytes) {
  if (!staged(berth)) return;
  // Neighbours fetch one piece while the next leaves, so both directions of the links work at once.
  const std::int64_t piece =
      round_up(std::max(copy_bytes_, (row_bytes / kMostPieces) + 1), kAlignment);
  berth.letter.piece_bytes = piece;
  berth.letter.first_piece = pieces_;
  const Stream stream{outbound_.get()};
  std::byte* rows = berth.windows[0]->data() + berth.letter.rows_at[0];
  backend_.wait(stream, berth.packed);
  for (std::int64_t at = 0; at < row_bytes; at += piece) {
    backend_.copy_one({rows + at, berth.staging.data() + at, std::min(piece, row_bytes - at)},
                      stream);
    fabric_.flags()->signal(kShipped, ++pieces_, stream);
  }
  backend_.record(berth.shipped, stream);
}

void Harbour::trade(const char* operation, Berth& berth, std::span<const std::byte> note,
                    std::span<std::byte> notes) {
  const auto& hosts = fabric_.hosts();
  const std::size_t size = sizeof(Letter) + note.size();
  mail_.resize(size * (hosts.ranks() + 1));
  const auto mine = std::span(mail_).last(size);
  std::memcpy(mine.data(), &berth.letter, sizeof(Letter));
  std::memcpy(mine.data() + sizeof(Letter), note.data(), note.size());
  fabric_.gather(operation, mine, mail_);
  berth.letters.resize(hosts.ranks());
  for (const int rank : hosts.around(fabric_.rank())) {
    const auto mail = std::span(mail_).subspan(rank * size, size);
    std::memcpy(&berth.letters[rank], mail.data(), sizeof(Letter));
    std::memcpy(&notes[rank * note.size()], mail.data() + sizeof(Letter), note.size());
  }
  map_new_windows(operation, berth);
}

void Harbour::map_new_windows(const char* operation, Berth& berth) {
  std::vector<std::pair<std::array<int, 3>, Window::Handle>> fresh;
  for (const int rank : fabric_.hosts().around(fabric_.rank())) {
    for (const int hold : {0, 1}) {
      const Window::Handle& handle = berth.letters[rank].windows[hold];
      const std::array key{rank, berth.letters[rank].berth, hold};
      if (handle.serial == 0) continue;
      const auto& known = mapped_[key];
      if (!known || known->handle().serial != handle.serial) fresh.emplace_back(key, handle);
    }
  }
  if (fresh.empty()) return;
  backend_.finish(berth.packed, fabric_.device_timeout());  // It has left the windows they replace.
  for (const auto& [key, handle] : fresh) {
    if (key[0] == fabric_.rank()) continue;
    mapped_[key].reset();
    mapped_[key] = fabric_.map(operation, key[0], handle);
  }
  // Every neighbour saw the same handles and so comes here. Afterwards an old window can be freed,
  // and the owner of a new one may exit.
  fabric_.gather(operation, {}, {});
  for (const auto& [key, handle] : fresh) {
    if (key[0] == fabric_.rank()) mapped_[key] = berth.windows[key[2]];
  }
}

Stream Harbour::inbound(Berth& berth) {
  const Stream stream{inbound_.get()};
  if (!std::exchange(berth.inbound, true)) backend_.wait(stream, berth.packed);
  return stream;
}

std::vector<const std::byte*> Harbour::fetch(Berth& berth, std::span<const Range> ranges) {
  const auto copied = [&](const Range& range) {
    const int chooser = range.hold == Hold::own ? range.rank : fabric_.rank();
    return range.bytes > 0 && berth.letters[chooser].by_copies;
  };
  std::int64_t bytes = 0;
  for (const Range& range : ranges) bytes += copied(range) ? round_up(range.bytes, kAlignment) : 0;
  std::byte* to = bytes > 0 ? reserve(berth.inbox, bytes, inbound(berth)) : nullptr;

  std::vector<const std::byte*> places;
  for (const Range& range : ranges) {
    places.push_back(nullptr);
    if (range.bytes == 0) continue;
    const Letter& letter = berth.letters[range.rank];
    const auto hold = static_cast<int>(range.hold);
    const std::byte* from = mapped_.at({range.rank, letter.berth, hold})->data() + range.at +
                            (range.region == Region::rows ? letter.rows_at[hold] : 0);
    places.back() = copied(range) ? to : from;
    if (!copied(range)) continue;
    if (range.hold == Hold::own && !contains(berth.awaited, range.rank)) {
      fabric_.flags()->await(range.rank, kPacked, berth.number, inbound(berth));
      berth.awaited.push_back(range.rank);
    }
    copy_in(berth, range, {to, from, range.bytes});
    to += round_up(range.bytes, kAlignment);
  }
  return places;
}

void Harbour::copy_in(const Berth& berth, const Range& range, const device::Copy& whole) {
  const Stream stream{inbound_.get()};
  const Letter& letter = berth.letters[range.rank];
  if (letter.piece_bytes == 0 || range.hold != Hold::own || range.region != Region::rows) {
    backend_.copy_one(whole, stream);
    return;
  }
  for (std::int64_t done = 0; done < whole.bytes;) {
    const std::int64_t pieces = ((range.at + done) / letter.piece_bytes) + 1;
    const std::int64_t end = std::min(whole.bytes, (pieces * letter.piece_bytes) - range.at);
    fabric_.flags()->await(range.rank, kShipped,
                           letter.first_piece + static_cast<std::uint32_t>(pieces), stream);
    backend_.copy_one({static_cast<std::byte*>(whole.to) + done,
                       static_cast<const std::byte*>(whole.from) + done, end - done},
                      stream);
    done = end;
  }
}

void Harbour::await_neighbours(Berth& berth, Stream stream) {
  auto* flags = fabric_.flags();
  if (flags == nullptr) return;
  for (const int rank : fabric_.hosts().around(fabric_.rank())) {
    if (rank == fabric_.rank() || contains(berth.awaited, rank)) continue;
    flags->await(rank, kPacked, berth.number, stream);
    berth.awaited.push_back(rank);
  }
}

void Harbour::moor(Berth& berth) {
  if (berth.inbound) backend_.record(berth.arrived, {inbound_.get()});
  std::vector<device::Scratch> outgrown;
  const std::scoped_lock lock(outgrown_mutex_);
  outgrown.swap(outgrown_);
}

void Harbour::arrive(Berth& berth, Stream stream) {
  if (berth.inbound) backend_.wait(stream, berth.arrived);
  if (staged(berth)) backend_.wait(stream, berth.shipped);
  await_neighbours(berth, stream);
}

void Harbour::release(Berth& berth) {
  berth.open = false;
  for (Berth& other : berths_) {
    if (other.read || reached(other.number, berth.number)) continue;
    other.read = std::ranges::none_of(fabric_.hosts().around(fabric_.rank()), [&](int rank) {
      const Letter& letter = berth.letters[rank];
      return contains(std::span(letter.open).first(letter.open_count), other.number);
    });
  }
}

void Harbour::drain() {
  backend_.finish(Stream{outbound_.get()}, fabric_.device_timeout());
  backend_.finish(Stream{inbound_.get()}, fabric_.device_timeout());
}

}  // namespace tokenferry::fabric
