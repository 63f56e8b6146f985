#include "ep/header.hpp"

#include <limits>
#include <string>

#include "core/check.hpp"

namespace tokenferry::ep {
namespace {

std::string describe(const Header& header) {
  if (header.call == Call::dispatch) return concat("dispatch (batch ", header.batch, ")");
  return concat(header.call == Call::combine ? "combine" : "the backward pass of combine",
                " (batch ", header.batch, header.weighted != 0 ? ")" : ", weighted=False)");
}

}  // namespace

bool same_call(const Header& one, const Header& other) {
  return one.call == other.call && one.batch == other.batch && one.weighted == other.weighted &&
         one.format == other.format && one.placement_map == other.placement_map;
}

void check_same_call(const char* operation, Headers headers) {
  const Header& first = *headers[0];
  for (std::size_t rank = 1; rank < headers.size(); ++rank) {
    const Header& other = *headers[rank];
    if (same_call(first, other)) continue;
    if (other.call != first.call || other.batch != first.batch ||
        other.weighted != first.weighted) {
      refuse(operation, "ranks must make the same calls in the same order, but rank 0 called ",
             describe(first), " and rank ", rank, " called ", describe(other));
    }
    if (other.format != first.format) {
      refuse(operation, "ranks must send rows of the same types, with the same wire_dtype and the",
             " same inputs requiring gradients, but rank ", rank, " differs from rank 0");
    }
    refuse(operation, "ranks must pass the same placement, but rank ", rank,
           " differs from rank 0");
  }
}

void check_dispatch_headers(const Shape& shape, std::int64_t alignment, Headers headers) {
  std::int64_t tokens = 0;
  for (int rank = 0; rank < shape.ranks(); ++rank) {
    if (headers[rank]->counts()[shape.bad_bin()] > 0) {
      refuse("dispatch", "topk_ids must name experts, but rank ", rank,
             " passed an id that does not");
    }
    tokens += headers[rank]->counts()[shape.tokens_bin()];
  }
  constexpr std::int64_t kMost = std::numeric_limits<std::int32_t>::max();
  const auto& placement = shape.placement;
  if ((tokens * shape.top_k) + (placement.experts * alignment) <= kMost) return;
  for (int rank = 0; rank < placement.ranks; ++rank) {
    std::int64_t rows = 0;
    for (int expert = placement.first(rank); expert < placement.first(rank + 1); ++expert) {
      std::int64_t count = 0;
      for (const Header* header : headers) count += header->counts()[expert];
      rows += round_up(count, alignment);
    }
    if (rows > kMost)
      refuse("dispatch", "a rank can take ", kMost, " rows, but rank ", rank, " would get ", rows);
  }
}

}  // namespace tokenferry::ep
