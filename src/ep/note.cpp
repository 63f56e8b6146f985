#include "ep/note.hpp"

#include <limits>
#include <string>

#include "core/check.hpp"

namespace tokenferry::ep {
namespace {

std::string describe(const Note& note) {
  if (note.call == Call::dispatch) return concat("dispatch (batch ", note.batch, ")");
  return concat(note.call == Call::combine ? "combine" : "the backward pass of combine", " (batch ",
                note.batch, note.weighted != 0 ? ")" : ", weighted=False)");
}

}  // namespace

void check_same_call(const char* operation, Notes notes) {
  const Note& first = *notes[0];
  for (std::size_t rank = 1; rank < notes.size(); ++rank) {
    const Note& other = *notes[rank];
    if (other.call != first.call || other.batch != first.batch ||
        other.weighted != first.weighted) {
      refuse(operation, "ranks must make the same calls in the same order, but rank 0 called ",
             describe(first), " and rank ", rank, " called ", describe(other));
    }
    if (other.format != first.format) {
      refuse(operation, "ranks must send rows of the same types, with the same wire_dtype and the",
             " same inputs requiring gradients, but rank ", rank, " differs from rank 0");
    }
    if (other.seating != first.seating) {
      refuse(operation, "ranks must pass the same placement, but rank ", rank,
             " differs from rank 0");
    }
  }
}

void check_dispatch_notes(const Shape& shape, std::int64_t alignment, Notes notes) {
  std::int64_t tokens = 0;
  for (int rank = 0; rank < shape.ranks(); ++rank) {
    if (notes[rank]->counts()[shape.bad_bin()] > 0) {
      refuse("dispatch", "topk_ids must name experts, but rank ", rank,
             " passed an id that does not");
    }
    tokens += notes[rank]->counts()[shape.tokens_bin()];
  }
  constexpr std::int64_t kMost = std::numeric_limits<std::int32_t>::max();
  const auto& placement = shape.placement;
  if ((tokens * shape.top_k) + (placement.experts * alignment) <= kMost) return;
  for (int rank = 0; rank < placement.ranks; ++rank) {
    std::int64_t rows = 0;
    for (int expert = placement.first(rank); expert < placement.first(rank + 1); ++expert) {
      std::int64_t count = 0;
      for (const Note* note : notes) count += note->counts()[expert];
      rows += round_up(count, alignment);
    }
    if (rows > kMost)
      refuse("dispatch", "a rank can take ", kMost, " rows, but rank ", rank, " would get ", rows);
  }
}

}  // namespace tokenferry::ep
