#include "ep/census.hpp"

#include <algorithm>
#include <limits>
#include <string>

#include "core/check.hpp"

namespace tokenferry::ep {
namespace {

std::string describe(const Note& note) {
  if (note.call == Call::dispatch) return concat("dispatch (batch ", note.batch, ")");
  return concat("combine (batch ", note.batch,
                note.call == Call::combine ? ")" : ", weighted=False)");
}

std::int64_t rows_for(int expert, Notes notes) {
  std::int64_t rows = 0;
  for (const Note* note : notes) rows += note->counts()[expert];
  return rows;
}

void check_rows_fit(const Shape& shape, std::int64_t alignment, Notes notes,
                    std::int64_t group_tokens) {
  constexpr std::int64_t kMost = std::numeric_limits<std::int32_t>::max();
  const auto& placement = shape.placement;
  if ((group_tokens * shape.top_k) + (placement.experts * alignment) <= kMost) return;
  for (int rank = 0; rank < placement.ranks; ++rank) {
    std::int64_t rows = 0;
    for (int expert = placement.first(rank); expert < placement.first(rank + 1); ++expert) {
      rows += round_up(rows_for(expert, notes), alignment);
    }
    if (rows > kMost)
      refuse("dispatch", "a rank can take ", kMost, " rows, but rank ", rank, " would get ", rows);
  }
}

}  // namespace

void check_same_call(const char* operation, Notes notes) {
  for (std::size_t rank = 1; rank < notes.size(); ++rank) {
    if (notes[rank]->call != notes[0]->call || notes[rank]->batch != notes[0]->batch) {
      refuse(operation, "ranks must make the same calls in the same order, but rank 0 called ",
             describe(*notes[0]), " and rank ", rank, " called ", describe(*notes[rank]));
    }
  }
}

HostTables::HostTables(const Shape& shape, std::byte* block)
    : peers(reinterpret_cast<Peer*>(block)),
      first_rows(reinterpret_cast<std::int32_t*>(peers + shape.placement.ranks)),
      offsets(first_rows +
              (std::int64_t{shape.placement.ranks} * shape.placement.count(shape.rank))),
      counts(offsets + shape.placement.count(shape.rank) + 1) {}

std::int64_t HostTables::bytes(const Shape& shape) {
  const std::size_t ranks = shape.placement.ranks;
  const std::size_t numbers = ((ranks + 2) * shape.placement.count(shape.rank)) + 1;
  return static_cast<std::int64_t>((ranks * sizeof(Peer)) + (numbers * sizeof(std::int32_t)));
}

Census take_census(const Shape& shape, std::int64_t alignment, Notes notes,
                   const HostTables& tables) {
  const int ranks = shape.placement.ranks;
  Census census;
  for (const Note* note : notes) {
    census.group_tokens += note->tokens;
    census.most_tokens = std::max(census.most_tokens, note->tokens);
  }
  check_rows_fit(shape, alignment, notes, census.group_tokens);

  const int first = shape.placement.first(shape.rank);
  const int local = shape.placement.count(shape.rank);
  for (int expert = 0; expert < local; ++expert) {
    const auto offset = static_cast<std::int32_t>(census.rows);
    std::int32_t count = 0;
    for (int source = 0; source < ranks; ++source) {
      tables.first_rows[(source * local) + expert] = offset + count;
      count += notes[source]->counts()[first + expert];
    }
    tables.offsets[expert] = offset;
    tables.counts[expert] = count;
    census.rows += round_up(count, alignment);
    census.padding += round_up(count, alignment) - count;
  }
  tables.offsets[local] = static_cast<std::int32_t>(census.rows);

  // An outbox holds its replies by the rank that they go to; a rank's own need none.
  const auto replies = [&](int from, int to) {
    return from == to ? 0 : notes[to]->counts()[shape.reply_bin(from)];
  };
  census.first_reply_at.resize(ranks);
  for (int peer = 0; peer < ranks; ++peer) {
    tables.peers[peer].tokens = static_cast<std::int32_t>(notes[peer]->tokens);
    tables.peers[peer].first_reply = static_cast<std::int32_t>(census.replies_out);
    census.replies_out += replies(shape.rank, peer);
    census.replies_in += replies(peer, shape.rank);
    for (int to = 0; to < shape.rank; ++to) census.first_reply_at[peer] += replies(peer, to);
  }
  return census;
}

}  // namespace tokenferry::ep
