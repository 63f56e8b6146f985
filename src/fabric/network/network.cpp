#include "fabric/network/network.hpp"

#include <algorithm>
#include <utility>
#include <vector>

namespace tokenferry::fabric {
namespace {

// The wire idles while the first message is sealed and the last is opened, and each round costs a
// call of the collective. One that carries device memory moves far more in that time.
constexpr std::uint32_t kHostMessageBytes = 1U << 20U;
constexpr std::uint32_t kDeviceMessageBytes = 16U << 20U;
constexpr std::uint32_t kLargestMessageBytes = 1U << 30U;

template <class Item>
std::vector<Piece> pieces_of(const char* operation, const Wire& wire, std::span<const Item> items,
                             bool pack) {
  std::vector<Piece> pieces;
  for (const auto& [rank, data, bytes, dtype] : items) {
    require_range(operation, "a piece's rank", rank, 0, wire.size() - 1);
    if (bytes < 0) refuse(operation, "a piece's size must not be negative, got ", bytes);
    if (bytes == 0) continue;
    if (rank == wire.rank()) refuse(operation, "a piece must be another rank's, got rank ", rank);
    pieces.push_back({{rank, {const_cast<std::byte*>(data), static_cast<std::size_t>(bytes)}},
                      pack && (dtype == kBFloat16 || dtype == kFloat16)});
  }
  return pieces;
}

std::vector<Part> parts_of(std::span<const Piece> pieces) {
  std::vector<Part> parts(pieces.size());
  std::ranges::transform(pieces, parts.begin(), &Piece::part);
  return parts;
}

std::vector<Part> parts_of(std::vector<std::vector<record::Header>>& headers) {
  std::vector<Part> parts;
  for (int rank = 0; rank < std::ssize(headers); ++rank) {
    if (!headers[rank].empty())
      parts.push_back({rank, std::as_writable_bytes(std::span(headers[rank]))});
  }
  return parts;
}

std::vector<Piece> unpacked(std::span<const Part> parts) {
  std::vector<Piece> pieces;
  for (const Part& part : parts) pieces.push_back({part, false});
  return pieces;
}

void check_opened(const char* operation, const Messages& messages) {
  if (const auto rank = messages.failure()) {
    throw IntegrityError(concat(operation, ": a message from rank ", *rank,
                                " fails its check: it was altered, replayed, reordered or cut"));
  }
}

}  // namespace

Network::Network(const char* operation, std::shared_ptr<Collective> collective,
                 std::shared_ptr<device::Backend> backend, std::unique_ptr<Coder> coder,
                 const NetworkOptions& options)
    : collective_(std::move(collective)),
      backend_(std::move(backend)),
      coder_(std::move(coder)),
      wire_(operation, collective_, *backend_, options.timeout),
      sealed_(options.credentials.has_value()) {
  require_range(operation, "message_bytes", options.message_bytes, 0, kLargestMessageBytes);
  std::uint32_t bytes = options.message_bytes;
  if (bytes == 0) bytes = wire_.place() == Place::host ? kHostMessageBytes : kDeviceMessageBytes;
  const auto post = [](device::Backend& owner, Place place, std::uint32_t most) {
    return std::make_unique<Post>(Post{{owner, place, most}, {owner, place, most}});
  };
  notes_ = post(*host_, Place::host, kLargestMessageBytes);
  // Kernels reach pinned memory, so records are made and opened where the collective wants them.
  rows_ = post(*backend_, wire_.place(), bytes);
  run(operation, [&] { channels_ = admit(operation, wire_, options.credentials); });
}

void Network::all_gather(const char* operation, std::span<const std::byte> mine,
                         std::span<std::byte> all) {
  if (all.size() != mine.size() * wire_.size()) {
    refuse(operation, "the notes of ", wire_.size(), " ranks need ", mine.size() * wire_.size(),
           " bytes, got ", all.size());
  }
  run(operation, [&] {
    if (mine.empty()) return;
    const auto place_of = [&](int rank) { return all.subspan(rank * mine.size(), mine.size()); };
    const auto own = place_of(wire_.rank());
    if (own.data() != mine.data()) std::ranges::copy(mine, own.begin());
    std::vector<Part> sends;
    std::vector<Part> receives;
    for (int rank = 0; rank < wire_.size(); ++rank) {
      if (rank == wire_.rank()) continue;
      sends.push_back({rank, own});
      receives.push_back({rank, place_of(rank)});
    }
    swap_notes(operation, sends, receives, Content::note);
    plain_sent_ += static_cast<std::int64_t>(bytes_in(sends));
    plain_received_ += static_cast<std::int64_t>(bytes_in(receives));
  });
}

void Network::trade(const char* operation, std::span<const Outgoing> outgoing,
                    std::span<const Incoming> incoming, bool pack, Stream stream) {
  const auto out = pieces_of(operation, wire_, outgoing, pack);
  const auto in = pieces_of(operation, wire_, incoming, pack);
  const auto sends = parts_of(out);
  const auto receives = parts_of(in);
  run(operation, [&] {
    try {
      if (pack || sealed_) {
        rows_->out.cut(out, channels_.out, Content::rows);
        rows_->in.cut(in, channels_.in, Content::rows);
        swap_rows(operation, pack, stream);
      } else {
        wire_.move_rows(sends, receives, stream);
      }
    } catch (...) {
      // The caller may free its pieces, so the collective and then the device must leave them.
      wire_.close();
      wire_.drain(stream);
      throw;
    }
    plain_sent_ += static_cast<std::int64_t>(bytes_in(sends));
    plain_received_ += static_cast<std::int64_t>(bytes_in(receives));
  });
}

void Network::swap_notes(const char* operation, std::span<const Part> sends,
                         std::span<const Part> receives, Content content) {
  if (!sealed_) {
    wire_.move_notes(sends, receives);
    return;
  }
  auto& [out, in] = *notes_;
  out.cut(unpacked(sends), channels_.out, content);
  in.cut(unpacked(receives), channels_.in, content);
  host_coder_->seal(out.tasks(), {});
  for (std::size_t round = 0; round < std::max(out.rounds(), in.rounds()); ++round)
    wire_.move_notes(out.parts(round), in.parts(round));
  host_coder_->open(in.tasks(), {});
  check_opened(operation, in);
}

void Network::swap_headers(const char* operation) {
  auto mine = rows_->out.headers(wire_.size());
  auto theirs = rows_->in.headers(wire_.size());
  swap_notes(operation, parts_of(mine), parts_of(theirs), Content::headers);
  if (const auto rank = rows_->in.accept(theirs)) {
    throw IntegrityError(concat(operation, ": a header from rank ", *rank,
                                " must fit the piece that this rank expects, and does not"));
  }
}

void Network::swap_rows(const char* operation, bool pack, Stream stream) {
  auto& [out, in] = *rows_;
  // All sizes go first. One that went with each round would queue behind the rows of the round
  // before, and the wire would idle until it arrived.
  if (pack) {
    coder_->measure(out.tasks(), stream);
    wire_.drain(stream);
    out.arrange();
    swap_headers(operation);
  }
  const std::size_t rounds = std::max(out.rounds(), in.rounds());
  for (std::size_t round = 0; round < rounds; ++round) {
    coder_->seal(out.tasks(round), stream);
    wire_.start(out.parts(round), in.parts(round), stream);
  }
  for (std::size_t round = 0; round < rounds; ++round) {
    wire_.finish();
    coder_->open(in.tasks(round), stream);
  }
  wire_.drain(stream);
  check_opened(operation, in);
}

void Network::run(const char* operation, const std::function<void()>& body) {
  if (end_) std::rethrow_exception(end_);
  if (!rows_) refuse(operation, "the network is closed");
  try {
    body();
    return;
  } catch (const PeerLost& lost) {
    end_ = std::make_exception_ptr(PeerLost(concat(operation, ": ", lost.what()), lost.ranks()));
  } catch (...) {
    end_ = std::current_exception();
  }
  wire_.close();
  std::rethrow_exception(end_);
}

void Network::close() {
  wire_.close();
  wire_.free_staging();
  notes_ = nullptr;
  rows_ = nullptr;
  channels_ = {};
}

NetworkCounters Network::counters() const {
  return {plain_sent_, plain_received_, wire_.bytes_sent(), wire_.bytes_received()};
}

}  // namespace tokenferry::fabric
