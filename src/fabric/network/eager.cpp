#include "fabric/network/eager.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace tokenferry::fabric {
namespace {

// No extent of a first message is cut into several records.
constexpr std::uint32_t kUncut = 1U << 30U;

[[noreturn]] void throw_misfit(const char* operation, int rank) {
  throw IntegrityError(concat(operation, ": the rows in a message from rank ", rank,
                              " must be those that its header announces, and are not"));
}

}  // namespace

EagerMessages::Direction::Direction(device::Backend& backend, device::Backend& host, int ranks)
    : memory(backend, MemoryKind::host),
      messages(ranks),
      envelopes(ranks),
      sealed_texts(host, std::nullopt, kUncut),
      records(backend, std::nullopt, kUncut) {}

EagerMessages::EagerMessages(Wire& wire, Channels& channels, device::Backend& backend, Coder& coder,
                             Options options)
    : wire_(wire),
      channels_(channels),
      backend_(backend),
      coder_(coder),
      options_(std::move(options)),
      // With the headers and entries of a few records.
      body_room_(options_.most_bytes == 0 ? 0 : largest_record(options_.most_bytes) + 512),
      out_(backend, *host_, wire.size()),
      in_(backend, *host_, wire.size()),
      unread_(wire.size()),
      next_serials_(wire.size()) {}

void EagerMessages::lay_out(Direction& direction) const {
  const std::size_t room = body_at_ + body_room_;
  auto rest = direction.memory.reserve(room * options_.peers.size());
  std::ranges::fill(rest, std::byte{});
  for (const int rank : options_.peers) {
    direction.messages[rank] = rest.first(room);
    rest = rest.subspan(room);
  }
  direction.texts.resize(options_.sealed ? text_bytes_ * wire_.size() : 0);
}

std::span<std::byte> EagerMessages::text(Direction& direction, int rank) const {
  return options_.sealed ? std::span(direction.texts).subspan(rank * text_bytes_, text_bytes_)
                         : direction.messages[rank].first(text_bytes_);
}

void EagerMessages::cut_texts(Direction& direction, std::span<Channel> channels) {
  std::vector<Extent> texts;
  texts.reserve(options_.peers.size());
  for (const int rank : options_.peers) texts.push_back({{rank, text(direction, rank)}, false});
  direction.sealed_texts.cut(texts, channels, Content::control);
}

std::vector<Part> EagerMessages::parts(const Direction& direction, std::size_t first) const {
  std::vector<Part> found;
  found.reserve(options_.peers.size());
  for (const int rank : options_.peers) {
    const std::size_t end = body_at_ + direction.envelopes[rank].body_bytes;
    if (end > first) found.push_back({rank, direction.messages[rank].subspan(first, end - first)});
  }
  return found;
}

std::vector<Extent> EagerMessages::choose(std::span<const Extent> outgoing) {
  struct Need {
    std::size_t raw = 0;
    std::size_t in_records = 0;
    bool packed = false;
  };
  std::vector<Need> needs(wire_.size());
  for (const auto& [part, packed] : outgoing) {
    Need& need = needs[part.rank];
    need.raw += part.bytes.size();
    need.in_records += largest_record(part.bytes.size());
    need.packed = need.packed || packed;
  }
  std::vector<Extent> chosen;
  for (const Extent& extent : outgoing) {
    const int rank = extent.part.rank;
    const Need& need = needs[rank];
    if (out_.messages[rank].empty() || need.raw > options_.most_bytes) continue;
    if ((options_.sealed || need.packed) && need.in_records > body_room_) continue;
    ++out_.envelopes[rank].extents;
    out_.envelopes[rank].packed = need.packed ? 1 : 0;
    chosen.push_back(extent);
  }
  return chosen;
}

void EagerMessages::write_bodies(std::span<const Extent> extents, Stream stream) {
  if (extents.empty()) return;
  std::vector<std::span<std::byte>> room(wire_.size());
  for (const int rank : options_.peers) room[rank] = out_.messages[rank].subspan(body_at_);
  std::vector<Extent> coded;
  for (const Extent& extent : extents) {
    const auto& [rank, bytes] = extent.part;
    if (options_.sealed || out_.envelopes[rank].packed != 0) {
      coded.push_back(extent);
      continue;
    }
    backend_.copy_one({room[rank].data(), bytes.data(), std::ssize(bytes)}, stream);
    room[rank] = room[rank].subspan(bytes.size());
  }
  if (!coded.empty()) {
    Messages& records = out_.records;
    records.cut(coded, channels_.out, Content::rows);
    if (std::ranges::any_of(coded, &Extent::packed)) {
      coder_.measure(records.tasks(), stream);
      wire_.drain(stream);
      records.arrange();
    }
    records.place_in(room);
    coder_.seal(records.tasks(), stream);
  }
  wire_.drain(stream);
  for (const int rank : options_.peers)
    out_.envelopes[rank].body_bytes = static_cast<std::uint32_t>(body_room_ - room[rank].size());
}

std::size_t EagerMessages::send(std::span<const std::byte> header, std::span<const Extent> outgoing,
                                Stream stream) {
  if (const std::size_t bytes = sizeof(Envelope) + header.size(); bytes != text_bytes_) {
    text_bytes_ = bytes;
    body_at_ = options_.sealed ? largest_record(bytes)
                               : record::whole_units(static_cast<std::uint32_t>(bytes));
    lay_out(out_);
    lay_out(in_);
  }
  std::ranges::fill(out_.envelopes, Envelope{});
  std::ranges::fill(in_.envelopes, Envelope{});
  // The text has the first serial number, since only it tells how many the body takes.
  if (options_.sealed) cut_texts(out_, channels_.out);
  write_bodies(choose(outgoing), stream);
  std::size_t body_bytes = 0;
  for (const int rank : options_.peers) {
    std::memcpy(text(out_, rank).data(), &out_.envelopes[rank], sizeof(Envelope));
    std::ranges::copy(header, text(out_, rank).begin() + sizeof(Envelope));
    body_bytes += out_.envelopes[rank].body_bytes;
  }
  if (options_.sealed) {
    auto room = out_.messages;
    out_.sealed_texts.place_in(room);
    host_coder_->seal(out_.sealed_texts.tasks(), {});
  }

  auto sends = parts(out_, 0);
  auto receives = parts(in_, 0);
  for (std::size_t i = 0; i < sends.size(); ++i) {
    if (wire_.takes_any_size()) {
      receives[i].bytes = in_.messages[receives[i].rank];
    } else {
      sends[i].bytes = sends[i].bytes.first(body_at_);
    }
  }
  wire_.start_control(std::move(sends), std::move(receives));
  return body_bytes;
}

void EagerMessages::open_texts(const char* operation) {
  cut_texts(in_, channels_.in);
  std::vector<std::span<std::byte>> unread(wire_.size());
  for (const int rank : options_.peers) unread[rank] = in_.messages[rank].first(body_at_);
  if (const auto rank = in_.sealed_texts.find_in(unread)) throw_unopened(operation, *rank);
  host_coder_->open(in_.sealed_texts.tasks(), {});
  if (const auto rank = in_.sealed_texts.failure()) throw_unopened(operation, *rank);
}

void EagerMessages::receive(const char* operation, std::span<std::byte> all) {
  wire_.finish_control();
  // A call that the ranks refuse leaves its records unopened.
  for (const int rank : options_.peers)
    channels_.in[rank].serial = std::max(channels_.in[rank].serial, next_serials_[rank]);
  if (options_.sealed) open_texts(operation);
  const std::size_t header_bytes = text_bytes_ - sizeof(Envelope);
  for (const int rank : options_.peers) {
    Envelope& envelope = in_.envelopes[rank];
    std::memcpy(&envelope, text(in_, rank).data(), sizeof envelope);
    if (envelope.body_bytes > body_room_ || envelope.extents > envelope.body_bytes)
      throw_misfit(operation, rank);
    // The rest of the room holds an earlier call's bytes.
    if (wire_.takes_any_size() && wire_.last_size(rank) != body_at_ + envelope.body_bytes)
      throw_misfit(operation, rank);
    std::ranges::copy(text(in_, rank).subspan(sizeof envelope), &all[rank * header_bytes]);
    unread_[rank] = in_.messages[rank].subspan(body_at_, envelope.body_bytes);
    const bool coded = options_.sealed || envelope.packed != 0;
    next_serials_[rank] = channels_.in[rank].serial + (coded ? envelope.extents : 0);
  }
  if (!wire_.takes_any_size()) wire_.move_control(parts(out_, body_at_), parts(in_, body_at_));
}

void EagerMessages::skip_sent(std::vector<Extent>& outgoing) {
  std::vector<Extent> rest;
  for (const Extent& extent : outgoing) {
    std::uint32_t& sent = out_.envelopes[extent.part.rank].extents;
    if (sent == 0) {
      rest.push_back(extent);
    } else {
      --sent;
    }
  }
  outgoing = std::move(rest);
}

void EagerMessages::deliver(const char* operation, std::vector<Extent>& incoming, Stream stream) {
  std::vector<Extent> rest;
  std::vector<Extent> coded;
  for (const auto& [part, packable] : incoming) {
    Envelope& envelope = in_.envelopes[part.rank];
    if (envelope.extents == 0) {
      rest.push_back({part, packable});
      continue;
    }
    --envelope.extents;
    if (part.bytes.size() > options_.most_bytes) throw_misfit(operation, part.rank);
    if (options_.sealed || envelope.packed != 0) {
      coded.push_back({part, packable && envelope.packed != 0});
      continue;
    }
    auto& unread = unread_[part.rank];
    if (part.bytes.size() > unread.size()) throw_misfit(operation, part.rank);
    backend_.copy_one({part.bytes.data(), unread.data(), std::ssize(part.bytes)}, stream);
    unread = unread.subspan(part.bytes.size());
  }
  if (rest.size() == incoming.size()) return;
  if (!coded.empty()) {
    in_.records.cut(coded, channels_.in, Content::rows);
    if (const auto rank = in_.records.find_in(unread_)) throw_misfit(operation, *rank);
    coder_.open(in_.records.tasks(), stream);
  }
  wire_.drain(stream);
  if (const auto rank = coded.empty() ? std::nullopt : in_.records.failure())
    throw_unopened(operation, *rank);
  for (const Extent& extent : incoming) {
    const int rank = extent.part.rank;
    if (in_.envelopes[rank].extents == 0 && !unread_[rank].empty()) throw_misfit(operation, rank);
  }
  incoming = std::move(rest);
}

}  // namespace tokenferry::fabric
