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
// Rows that go with a header save a round trip, and cost a copy at each end and room for each peer.
constexpr std::size_t kEagerBytes = 256U << 10U;
constexpr std::size_t kEagerBytesOfAllPeers = 16U << 20U;

std::vector<Extent> extents_of(const char* operation, const Wire& wire,
                               std::span<const PeerRows> items, bool pack) {
  std::vector<Extent> extents;
  for (const auto& [rank, data, bytes, dtype] : items) {
    require_range(operation, "an extent's rank", rank, 0, wire.size() - 1);
    if (bytes < 0) refuse(operation, "an extent's size must not be negative, got ", bytes);
    if (bytes == 0) continue;
    if (rank == wire.rank()) refuse(operation, "an extent must be another rank's, got rank ", rank);
    extents.push_back({{rank, {data, static_cast<std::size_t>(bytes)}},
                       pack && (dtype == kBFloat16 || dtype == kFloat16)});
  }
  return extents;
}

std::vector<Part> parts_of(std::span<const Extent> extents) {
  std::vector<Part> parts(extents.size());
  std::ranges::transform(extents, parts.begin(), &Extent::part);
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

std::vector<Extent> unpacked(std::span<const Part> parts) {
  std::vector<Extent> extents;
  for (const Part& part : parts) extents.push_back({part, false});
  return extents;
}

void check_opened(const char* operation, const Messages& messages) {
  if (const auto rank = messages.failure()) throw_unopened(operation, *rank);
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
  if (bytes == 0)
    bytes = wire_.memory_kind() == MemoryKind::host ? kHostMessageBytes : kDeviceMessageBytes;
  const auto post = [](device::Backend& owner, MemoryKind memory_kind, std::uint32_t most) {
    return std::make_unique<Duplex>(Duplex{{owner, memory_kind, most}, {owner, memory_kind, most}});
  };
  control_ = post(*host_, MemoryKind::host, kLargestMessageBytes);
  // Kernels reach pinned memory, so records are made and opened where the collective wants them.
  rows_ = post(*backend_, wire_.memory_kind(), bytes);
  run(operation, [&] { channels_ = admit(operation, wire_, options.credentials); });
  for (auto* channels : {&channels_.out, &channels_.in}) {
    for (Channel& channel : *channels) channel.cipher = options.cipher;
  }
  const std::size_t share = std::min(kEagerBytes, kEagerBytesOfAllPeers / wire_.size());
  eager_bytes_ = options.eager_bytes.value_or(wire_.takes_host_memory() ? share : 0);
  eager_ =
      std::make_unique<EagerMessages>(wire_, channels_, *backend_, *coder_,
                                      EagerMessages::Options{options.peers, eager_bytes_, sealed_});
}

std::size_t Network::send_header(const char* operation, std::span<const std::byte> header,
                                 std::span<const PeerRows> outgoing, bool pack, Stream stream) {
  const auto out = extents_of(operation, wire_, outgoing, pack);
  std::size_t bytes = 0;
  run(operation, stream, [&] { bytes = eager_->send(header, out, stream); });
  return bytes;
}

void Network::receive_headers(const char* operation, std::span<std::byte> all) {
  run(operation, [&] { eager_->receive(operation, all); });
}

void Network::all_to_all(const char* operation, std::span<const PeerRows> outgoing,
                         std::span<const PeerRows> incoming, bool pack, Stream stream) {
  auto out = extents_of(operation, wire_, outgoing, pack);
  auto in = extents_of(operation, wire_, incoming, true);
  run(operation, stream, [&] {
    eager_->skip_sent(out);
    eager_->deliver(operation, in, stream);
    if (out.empty() && in.empty()) return;
    if (!pack && !sealed_) {
      wire_.move_rows(parts_of(out), parts_of(in), stream);
      return;
    }
    for (Extent& extent : in) extent.packed = extent.packed && pack;
    rows_->out.cut(out, channels_.out, Content::rows);
    rows_->in.cut(in, channels_.in, Content::rows);
    exchange_rows(operation, pack, stream);
  });
}

void Network::exchange_control(const char* operation, std::span<const Part> sends,
                               std::span<const Part> receives, Content content) {
  if (!sealed_) {
    wire_.move_control(sends, receives);
    return;
  }
  auto& [out, in] = *control_;
  out.cut(unpacked(sends), channels_.out, content);
  in.cut(unpacked(receives), channels_.in, content);
  host_coder_->seal(out.tasks(), {});
  for (std::size_t round = 0; round < std::max(out.rounds(), in.rounds()); ++round)
    wire_.move_control(out.parts(round), in.parts(round));
  host_coder_->open(in.tasks(), {});
  check_opened(operation, in);
}

void Network::exchange_record_headers(const char* operation) {
  auto mine = rows_->out.headers(wire_.size());
  auto theirs = rows_->in.headers(wire_.size());
  exchange_control(operation, parts_of(mine), parts_of(theirs), Content::headers);
  if (const auto rank = rows_->in.accept(theirs)) {
    throw IntegrityError(concat(operation, ": a header from rank ", *rank,
                                " must fit the extent that this rank expects, and does not"));
  }
}

void Network::exchange_rows(const char* operation, bool pack, Stream stream) {
  auto& [out, in] = *rows_;
  // All sizes go first. One that went with each round would queue behind the rows of the round
  // before, and the wire would idle until it arrived.
  if (pack) {
    coder_->measure(out.tasks(), stream);
    wire_.drain(stream);
    out.arrange();
    exchange_record_headers(operation);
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

void Network::run(const char* operation, Stream stream, const std::function<void()>& body) {
  run(operation, [&] {
    try {
      body();
    } catch (...) {
      // The caller may free its extents, so the collective and then the device must leave them.
      wire_.close();
      wire_.drain(stream);
      throw;
    }
  });
}

void Network::close() {
  wire_.close();
  wire_.free_staging();
  control_ = nullptr;
  rows_ = nullptr;
  eager_ = nullptr;
  channels_ = {};
}

}  // namespace tokenferry::fabric
