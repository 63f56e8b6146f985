#include "kv/cache/server/protocol.hpp"

#include <algorithm>
#include <utility>

#include "record/format.hpp"

namespace tokenferry::kv::protocol {
namespace {

constexpr std::int64_t kHeaderBytes = sizeof(record::Header);

template <std::size_t kPlace = 0>
Call decode_call(std::size_t number, Decoder& message) {
  if constexpr (kPlace == std::variant_size_v<Call>) {
    throw Disconnected(concat("there is no call of the number ", number));
  } else {
    if (number != kPlace) return decode_call<kPlace + 1>(number, message);
    return message.last<std::variant_alternative_t<kPlace, Call>>();
  }
}

bool lies_within(Extent extent, std::int64_t memory_bytes) {
  return extent.offset >= 0 && extent.offset % record::kUnit == 0 &&
         extent.bytes <= memory_bytes - extent.offset;
}

void check_format(const ChunkFormat& format) {
  const char* operation = "cache";
  if (format.records.empty()) refuse(operation, "a series must have a layer");
  std::int64_t all = 0;
  for (const auto [least, most] : format.records) {
    require_range(operation, "a record's greatest size", most, kHeaderBytes, 1U << 31U);
    require_range(operation, "a record's least size", least, kHeaderBytes, most);
    if (most % record::kUnit != 0)
      refuse(operation, "a record's size must be a multiple of ", record::kUnit, ", got ", most);
    all += most;
  }
  require_range(operation, "a chunk's greatest size", format.largest, all, all);
  require_range(operation, "a chunk's least size", format.smallest, 1, all);
  require_range(operation, "a chunk's KV", format.raw_bytes, 0, all);
}

bool ascend_within(std::span<const std::int64_t> stops, std::int64_t last) {
  return stops.empty() || (stops.front() > 0 && stops.back() <= last &&
                           std::ranges::adjacent_find(stops, std::greater_equal()) == stops.end());
}

}  // namespace

Request decode_request(std::span<const std::byte> message) {
  Decoder decoder(message);
  auto released = decoder.next<std::vector<LeaseId>>();
  const auto number = decoder.next<std::uint8_t>();
  return {std::move(released), decode_call(number, decoder)};
}

void check_version(Decoder& message, bool of_server) {
  const auto other = message.next<Version>();
  if (other.name != kName) throw Disconnected("the other end does not speak the cache's protocol");
  if (other.number == kVersion) return;
  const auto text = [](const Version& one) {
    return concat("tokenferry ", one.release.substr(0, 64), " (protocol ", one.number, ")");
  };
  throw Refused(concat("the server is ", text(of_server ? other : Version{}), " and the client ",
                       text(of_server ? Version{} : other), "; they need the same protocol"));
}

bool is_pseudonym(std::string_view text) {
  return text.size() == 16 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

std::int64_t layers_of(std::span<const Series> series) {
  std::int64_t layers = 0;
  for (const Series& one : series) layers += std::ssize(one.format.records);
  return layers;
}

void check_chunks(const Chunks& chunks) {
  const char* operation = "cache";
  const std::int64_t layers = layers_of(chunks.series);
  require_range(operation, "the number of layers", layers, 1, kMostLayers);
  require_range<std::int64_t>(operation, "the number of chunks", std::ssize(chunks.keys), 0,
                              std::min(kMostChunks, kMostRecords / layers));
  for (const Series& series : chunks.series) check_format(series.format);
  if (!is_pseudonym(chunks.tenant))
    refuse(operation, "a tenant must be given as a pseudonym of 16 hexadecimal digits");
}

bool allows(const ChunkFormat& format, std::size_t layer, std::int64_t bytes) {
  return layer < format.records.size() && bytes % record::kUnit == 0 &&
         bytes >= format.records[layer].least && bytes <= format.records[layer].most;
}

void check_found(const LookUp::Reply& found, std::int64_t chunks) {
  if (found.pooled < 0 || found.pooled > found.held || found.held > chunks ||
      !ascend_within(found.stops, found.held) || !ascend_within(found.pooled_stops, found.held)) {
    throw Disconnected("the server found chunks that were not looked for");
  }
}

void check_pinned(std::int64_t pinned, std::int64_t chunks) {
  if (pinned < 0 || pinned > chunks)
    throw Disconnected("the server pinned chunks that were not asked for");
}

void check_erasures(const Erasures& erasures) {
  const auto sound = [](const auto& entry) {
    const auto& [tier, one] = entry;
    return (tier == "pool" || tier == "disk" || tier == "remote") && one.chunks >= 0 &&
           one.bytes >= 0 && one.unattributed >= 0;
  };
  if (!erasures.contains("pool") || !std::ranges::all_of(erasures, sound))
    throw Disconnected("the server's account of a drop cannot be right");
}

void TransferBounds::check(const Step& step) const {
  if (step.kind == Step::Kind::end && step.first == 0 && step.end == 0) return;
  if (step.kind >= Step::Kind::end || step.series >= prompt.series.size() ||
      step.series != read_series.value_or(step.series) || !allows_chunks(step) ||
      !allows_records(step)) {
    throw Disconnected("the server named chunks or records outside a transfer's bounds");
  }
}

bool TransferBounds::allows_chunks(const Step& step) const {
  const Series& series = prompt.series[step.series];
  if (step.first < 0 || step.first > step.end) return false;
  if (series.reach == 0) {
    // A read only checks chunks that come before its own.
    const bool checks = step.kind == Step::Kind::check;
    return step.chunks.empty() &&
           (checks ? read_series && step.end <= first : step.first >= first && step.end <= end);
  }
  const auto asked_for = [&](std::int64_t chunk) {
    return read_series ? chunk >= first && chunk < end
                       : std::ranges::binary_search(series.given, chunk);
  };
  return step.kind != Step::Kind::check && step.end <= end - first &&
         std::ssize(step.chunks) == step.end - step.first &&
         std::ranges::all_of(step.chunks, asked_for);
}

bool TransferBounds::allows_records(const Step& step) const {
  if (!read_series) return step.records.empty() && !step.arriving;
  const ChunkFormat& format = prompt.series[step.series].format;
  const auto sound = [&](const Records& records) {
    for (std::size_t layer = 0; layer < records.size(); ++layer) {
      // A record that a lower tier has lost is only a header.
      const Extent extent = records[layer];
      if (extent.bytes != kHeaderBytes && !allows(format, layer, extent.bytes)) return false;
      if (!lies_within(extent, memory_bytes)) return false;
    }
    return records.size() == format.records.size();
  };
  return std::ssize(step.records) == step.end - step.first &&
         std::ranges::all_of(step.records, sound);
}

void TransferBounds::check(std::span<const Extent> room,
                           std::span<const std::uint32_t> sizes) const {
  const auto fits = [&](Extent extent, std::int64_t bytes) {
    return extent.bytes == bytes && lies_within(extent, memory_bytes);
  };
  if (room.size() > sizes.size() || !std::ranges::equal(room, sizes.first(room.size()), fits))
    throw Disconnected("the server gave room of another size, or outside the pool");
}

}  // namespace tokenferry::kv::protocol
