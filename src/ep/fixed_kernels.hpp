#pragma once

#include "device/cuda/grid.hpp"
#include "ep/tables.hpp"
#include "fabric/flags.hpp"

// What the host does in other groups, done by single blocks in one with fixed shapes. All state is
// on the device, so a graph can replay them. The CPU runs the same structs.
namespace tokenferry::ep {

/// What only a kernel could see, in pinned memory, for `check`.
struct Faults {
  BadId bad{-1, 0};
  std::int64_t rows = 0;  ///< That `crowded` would have needed.
  std::int32_t crowded = -1;
  std::int32_t differing = -1;  ///< A rank that made another call.
};

/// Raises one of this rank's flags to the epoch, after adding `step` to that.
struct Raise {
  static constexpr int kThreads = 1;
  static constexpr int kPhases = 1;
  struct Shared {};

  fabric::Flag* flag;
  std::uint32_t* epoch;
  std::uint32_t step;
  std::uint32_t signature;

  TF_HOST_DEVICE void operator()(int /*phase*/, device::Position /*at*/, Shared& /*shared*/) const {
    *epoch += step;
    flag->signature = signature;
    fabric::publish(flag->count, *epoch);
  }
};

/// Waits until every rank's flag has reached the epoch, or the watchdog has ended the group.
struct Await {
  static constexpr int kThreads = 32;
  static constexpr int kPhases = 1;
  struct Shared {};

  fabric::FlagPage* const* pages;
  int ranks;
  int rank;
  int flag;
  const std::uint32_t* epoch;
  std::uint32_t signature;
  std::int32_t* present;  ///< [ranks]: whether it came, with the same call. May be null.
  std::int32_t* broken;   ///< Set once the group has ended.
  Faults* faults;

  TF_HOST_DEVICE void announce() const {
    fabric::publish(pages[rank]->flags[flag].awaited, *epoch);
  }
  [[nodiscard]] TF_HOST_DEVICE bool ended() const {
    return fabric::observe(pages[rank]->ended) != 0;
  }
  [[nodiscard]] TF_HOST_DEVICE bool came(int other) const {
    return fabric::reached(fabric::observe(pages[other]->flags[flag].count), *epoch);
  }

  TF_HOST_DEVICE void operator()(int /*phase*/, device::Position at, Shared& /*shared*/) const {
    if (at.thread == 0) announce();
    for (int other = at.thread; other < ranks; other += kThreads) {
      bool here = came(other);
      while (!here && !ended()) here = came(other);
      if (present == nullptr) continue;
      here = here && !ended();
      if (!here) *broken = 1;
      const bool same = here && pages[other]->flags[flag].signature == signature;
      if (here && !same) faults->differing = other;
      present[other] = same ? 1 : 0;
    }
  }
};

/// Makes a dispatch's tables from every rank's counts. Rows that find no room get none.
struct Tally {
  static constexpr int kThreads = 256;
  static constexpr int kPhases = 3;
  struct Shared {
    std::int32_t run_rows[kThreads];
  };

  Shape shape;
  std::int32_t alignment;
  std::int32_t max_rows;
  std::int32_t expert_rows;    ///< If not 0, each expert has this many, used or not.
  const Peer* windows;         ///< [ranks], without `tokens`.
  std::int64_t counts_before;  ///< A rank's counts lie so many bytes before its slots.
  const std::int32_t* present;
  std::int32_t* totals;  ///< Scratch, [experts].
  Tables tables;
  Term* replies;
  Faults* faults;

  [[nodiscard]] TF_HOST_DEVICE int count(int source, int bin) const {
    if (source != shape.rank && present[source] == 0) return 0;
    const auto* slots = reinterpret_cast<const std::byte*>(windows[source].slots);
    return reinterpret_cast<const std::int32_t*>(slots - counts_before)[bin];
  }

  [[nodiscard]] TF_HOST_DEVICE int room(int expert) const {
    return expert_rows > 0 ? expert_rows : (totals[expert] + alignment - 1) / alignment * alignment;
  }

  TF_HOST_DEVICE void operator()(int phase, device::Position at, Shared& shared) const {
    // A thread takes a run of the local experts.
    const int length = (shape.local() + kThreads - 1) / kThreads;
    const int begin = least(at.thread * length, shape.local());
    const int end = least(begin + length, shape.local());
    if (phase == 0) {
      read_counts(at.thread);
    } else if (phase == 1) {
      int rows = 0;
      for (int expert = begin; expert < end; ++expert) rows += room(shape.first() + expert);
      shared.run_rows[at.thread] = rows;
      clear_replies(at.thread);
    } else {
      int offset = 0;
      for (int before = 0; before < at.thread; ++before) offset += shared.run_rows[before];
      for (int expert = begin; expert < end; ++expert) offset = place(expert, offset);
      if (at.thread == kThreads - 1) tables.offsets[shape.local()] = least(offset, max_rows);
      if (at.thread == kThreads - 1 && offset > max_rows) report(shape.rank, offset);
      look_for_crowds(at.thread);
    }
  }

 private:
  TF_HOST_DEVICE static int least(int one, int other) { return one < other ? one : other; }

  TF_HOST_DEVICE void report(int rank, int rows) const {
    faults->crowded = rank;
    faults->rows = rows;
  }

  TF_HOST_DEVICE void read_counts(int thread) const {
    for (int expert = thread; expert < shape.placement.experts; expert += kThreads) {
      const int own = expert - shape.first();
      int total = 0;
      for (int source = 0; source < shape.ranks(); ++source) {
        if (own >= 0 && own < shape.local()) {
          tables.first_rows[(source * shape.local()) + own] = total;
        }
        total += count(source, expert);
      }
      totals[expert] = total;
      if (expert_rows > 0 && total > expert_rows) report(shape.placement.owner(expert), total);
    }
    for (int source = thread; source < shape.ranks(); source += kThreads) {
      tables.peers[source] = windows[source];
      tables.peers[source].tokens = count(source, shape.tokens_bin());
      if (source != shape.rank)
        tables.replies[leg_to(source)] = count(source, shape.reply_bin(shape.rank));
    }
  }

  /// A rank whose group has ended waits for nobody, and may overwrite slots that are being read.
  /// Lists that resolve then skips must still be valid.
  TF_HOST_DEVICE void clear_replies(int thread) const {
    for (int source = 0; source < shape.ranks(); ++source) {
      if (source == shape.rank) continue;
      const int count = tables.replies[leg_to(source)];
      Term* lists = replies + (std::int64_t{windows[source].first_reply} * shape.reply_width());
      for (int reply = thread; reply < count; reply += kThreads) {
        lists[std::int64_t{reply} * shape.reply_width()] = {0, -1, 0.0F};
      }
    }
  }

  [[nodiscard]] TF_HOST_DEVICE int leg_to(int rank) const {
    return ((rank - shape.rank + shape.ranks()) % shape.ranks()) - 1;
  }

  /// Returns the next expert's offset.
  [[nodiscard]] TF_HOST_DEVICE int place(int expert, int offset) const {
    const int start = least(offset, max_rows);
    const int next = offset + room(shape.first() + expert);
    tables.offsets[expert] = start;
    tables.counts[expert] = least(totals[shape.first() + expert], least(next, max_rows) - start);
    for (int source = 0; source < shape.ranks(); ++source) {
      tables.first_rows[(source * shape.local()) + expert] += start;
    }
    return next;
  }

  /// A rank whose tokens another had no room for must learn of it too.
  TF_HOST_DEVICE void look_for_crowds(int thread) const {
    for (int rank = thread; rank < shape.ranks() && expert_rows == 0; rank += kThreads) {
      if (rank == shape.rank) continue;
      int rows = 0;
      const int end = shape.placement.first(rank + 1);
      for (int expert = shape.placement.first(rank); expert < end; ++expert) rows += room(expert);
      if (rows > max_rows) report(rank, rows);
    }
  }
};

}  // namespace tokenferry::ep
