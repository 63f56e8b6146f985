#pragma once

#include "ep/signals.hpp"

namespace tokenferry::ep {

/// Waits for a static call's peers. For a dispatch it then makes the tables from all ranks' counts,
/// as the host does in other groups. Rows that find no room get none.
struct LayoutArgs {
  Signals signals;
  bool releases;  ///< No kernel will read the rows, so the peers may overwrite them.
  bool lays_out;
  Shape shape;
  std::int32_t tokens;  ///< This rank's.
  std::int32_t alignment;
  std::int32_t max_rows;
  std::int32_t expert_rows;    ///< If not 0, each expert has this many, used or not.
  const Peer* windows;         ///< [ranks], without `tokens`.
  std::int64_t counts_before;  ///< A rank's counts lie so many bytes before its slots.
  std::int32_t* totals;        ///< Scratch, [experts].
  Tables tables;

  // First these two, for all experts and ranks.
  TF_HOST_DEVICE void add_up(int expert) const {
    const int local = expert - shape.first();
    const bool own = local >= 0 && local < shape.local();
    int total = 0;
    for (int source = 0; source < shape.ranks(); ++source) {
      if (own) tables.first_rows[(source * shape.local()) + local] = total;
      total += count(source, expert);
    }
    totals[expert] = total;
    if (expert_rows > 0 && total > expert_rows) report(shape.placement.owner(expert), total);
  }

  TF_HOST_DEVICE void describe(int source) const {
    tables.peers[source] = windows[source];
    tables.peers[source].tokens = source == shape.rank ? tokens : count(source, shape.tokens_bin());
    if (source == shape.rank) return;
    const int destination = ((source - shape.rank + shape.ranks()) % shape.ranks()) - 1;
    tables.replies[destination] = count(source, shape.reply_bin(shape.rank));
  }

  // Then these, with the sums of `room` over each rank's experts. A rank whose tokens another had
  // no room for must learn of it too.
  [[nodiscard]] TF_HOST_DEVICE int room(int expert) const {
    return expert_rows > 0 ? expert_rows : (totals[expert] + alignment - 1) / alignment * alignment;
  }

  TF_HOST_DEVICE void place(int expert, int offset) const {
    const int local = expert - shape.first();
    const int start = least(offset, max_rows);
    tables.offsets[local] = start;
    tables.counts[local] = least(totals[expert], least(offset + room(expert), max_rows) - start);
    for (int source = 0; source < shape.ranks(); ++source) {
      tables.first_rows[(source * shape.local()) + local] += start;
    }
  }

  TF_HOST_DEVICE void close(int owner, int rows) const {
    if (owner == shape.rank) tables.offsets[shape.local()] = least(rows, max_rows);
    if (expert_rows == 0 && rows > max_rows) report(owner, rows);
  }

 private:
  TF_HOST_DEVICE static int least(int one, int other) { return one < other ? one : other; }

  [[nodiscard]] TF_HOST_DEVICE int count(int source, int bin) const {
    if (!signals.present(source)) return 0;
    const auto* slots = reinterpret_cast<const std::byte*>(windows[source].slots);
    return reinterpret_cast<const std::int32_t*>(slots - counts_before)[bin];
  }

  TF_HOST_DEVICE void report(int rank, int rows) const { signals.faults->overflow = {rank, rows}; }
};

}  // namespace tokenferry::ep
