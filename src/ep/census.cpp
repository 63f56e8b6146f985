#include "ep/census.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

namespace tokenferry::ep {
namespace {

class Counter {
 public:
  Counter(const Shape& shape, const plan::Hosts& hosts, Notes notes, Census& census)
      : shape_(shape), hosts_(hosts), notes_(notes), self_(shape.rank), census_(census) {}

  void count_rows(std::int64_t alignment, const Tables& tables) {
    const int first = shape_.first();
    const int local = shape_.local();
    for (int expert = 0; expert < local; ++expert) {
      const auto offset = static_cast<std::int32_t>(census_.rows);
      std::int32_t count = 0;
      for (int source = 0; source < shape_.ranks(); ++source) {
        tables.first_rows[(source * local) + expert] = offset + count;
        count += notes_[source]->counts()[first + expert];
      }
      tables.offsets[expert] = offset;
      tables.counts[expert] = count;
      census_.rows += round_up(count, alignment);
      census_.padded = census_.padded || count % alignment != 0;
    }
    tables.offsets[local] = static_cast<std::int32_t>(census_.rows);
  }

  void count_outward(Peer* peers) {
    Outward& out = census_.outward;
    out.local_rows = leg_rows_before(shape_, *notes_[self_], hosts_.neighbours(self_));
    std::int64_t sent = out.local_rows;
    std::vector<std::int64_t> landed(shape_.ranks());  // By the rank of this host.
    for (int rank = 0; rank < shape_.ranks(); ++rank) {
      const Note& note = *notes_[rank];
      Run source{rank, 0, note.counts()[shape_.tokens_bin()]};
      if (!hosts_.together(rank, self_)) {
        const int via = note.relayed != 0 ? hosts_.gateway(rank, self_) : self_;
        source = {via, landed[via], leg(rank, via)};
        add(out.landings, {rank, landed[self_], leg(rank, self_)});
        for (const int member : hosts_.around(self_)) landed[member] += leg(rank, member);
        sent += add(out.sends, {rank, sent, leg(self_, rank)});
      } else if (rank != self_ && note.by_legs != 0) {
        source = {rank, leg_rows_before(shape_, note, hosts_.turn(rank, self_)), leg(rank, self_)};
      }
      out.sources.push_back(source);
      const std::int64_t replies = note.counts()[shape_.reply_bin(self_)];
      const bool exact = rank != self_ && hosts_.together(rank, self_) && note.by_legs != 0;
      out.needed.push_back(exact ? leg(rank, self_) : std::min(replies, source.rows));
      peers[rank].tokens = static_cast<std::int32_t>(source.rows);
      census_.most_tokens = std::max(census_.most_tokens, source.rows);
    }
    out.landed_rows = landed[self_];
  }

  /// An outbox holds replies by the turn of the rank that collects them, then by origin.
  void count_own_replies(Peer* peers) {
    Homeward& home = census_.homeward;
    std::vector<int> origins(shape_.ranks());
    std::iota(origins.begin(), origins.end(), 0);
    std::ranges::sort(origins, {},
                      [&](int origin) { return std::pair(turn(self_, origin), origin); });
    for (const int origin : origins) {
      const Run run{origin, census_.replies_out, replies(self_, origin)};
      peers[origin].first_reply = static_cast<std::int32_t>(run.first);
      census_.replies_out += run.rows;
      if (hosts_.together(collector(self_, origin), self_)) {
        home.local_rows += run.rows;
      } else {
        add(home.sends, run);
      }
    }
  }

  /// Returns `Tables::relay_bases`.
  std::vector<std::int32_t> count_others_replies(Peer* peers) {
    Homeward& home = census_.homeward;
    std::vector<std::int32_t> bases;
    for (int origin = 0; origin < shape_.ranks(); ++origin) {
      peers[origin].first_relay = -1;
      if (origin == self_ || collector(self_, origin) != self_) continue;
      peers[origin].first_relay = static_cast<std::int32_t>(census_.relays);
      peers[origin].relay_bases = static_cast<std::int32_t>(bases.size());
      bases.resize(bases.size() + hosts_.neighbours(self_));
      census_.relays += add(home.relay_sends, {origin, census_.relays, leg(origin, self_)});
    }
    home.bases.resize(shape_.ranks());
    for (int from = 0; from < shape_.ranks(); ++from) {
      if (from == self_) continue;
      if (hosts_.together(from, self_)) {
        count_fetch(from, peers, bases);
      } else {
        const std::int64_t rows = summed(self_) ? leg(self_, from) : replies(from, self_);
        home.bases[from] = home.landed_rows;
        home.landed_rows += add(home.landings, {from, home.landed_rows, rows});
      }
    }
    for (int from = 0; from < shape_.ranks(); ++from) {
      if (!hosts_.together(from, self_)) home.bases[from] = home.bases[collector_there(from)];
    }
    census_.replies_in += home.landed_rows;
    return bases;
  }

 private:
  static std::int64_t add(std::vector<Run>& runs, Run run) {
    if (run.rows > 0) runs.push_back(run);
    return run.rows;
  }

  void count_fetch(int from, const Peer* peers, std::vector<std::int32_t>& bases) {
    Run run{from, 0, 0};
    for (int origin = 0; origin < shape_.ranks(); ++origin) {
      if (collector(from, origin) != self_) {
        run.first += turn(from, origin) < hosts_.turn(from, self_) ? replies(from, origin) : 0;
        continue;
      }
      if (origin == self_) {
        census_.homeward.bases[from] = run.rows;
      } else {
        bases[peers[origin].relay_bases + hosts_.turn(self_, from)] =
            static_cast<std::int32_t>(run.rows);
      }
      run.rows += replies(from, origin);
    }
    census_.replies_in += add(census_.homeward.fetches, run);
  }

  [[nodiscard]] std::int64_t leg(int from, int to) const {
    return notes_[from]->counts()[shape_.leg_bin(hosts_.turn(from, to))];
  }

  /// Whether each other host adds up its replies to `origin`.
  [[nodiscard]] bool summed(int origin) const {
    return notes_[origin]->relayed != 0 && !shape_.invariant;
  }

  /// The rank that takes `from`'s replies to `origin`.
  [[nodiscard]] int collector(int from, int origin) const {
    return summed(origin) && !hosts_.together(from, origin) ? hosts_.gateway(origin, from) : origin;
  }

  /// The rank from which this one gets the replies of `from`, which is on another host.
  [[nodiscard]] int collector_there(int from) const {
    return summed(self_) ? hosts_.gateway(self_, from) : from;
  }

  [[nodiscard]] int turn(int from, int origin) const {
    return hosts_.turn(from, collector(from, origin));
  }

  /// Those that pass through `from`'s outbox: a rank adds its own rows as they are.
  [[nodiscard]] std::int64_t replies(int from, int origin) const {
    return collector(from, origin) == from ? 0 : notes_[origin]->counts()[shape_.reply_bin(from)];
  }

  const Shape& shape_;
  const plan::Hosts& hosts_;
  Notes notes_;
  int self_;
  Census& census_;
};

}  // namespace

std::int64_t leg_rows_before(const Shape& shape, const Note& note, int legs) {
  const std::int32_t* first = note.counts() + shape.leg_bin(0);
  return std::accumulate(first, first + legs, std::int64_t{0});
}

Census take_census(const Shape& shape, const plan::Hosts& hosts, std::int64_t alignment,
                   Notes notes, std::vector<std::byte>& block) {
  Census census;
  for (const Note* note : notes) {
    census.group_tokens += note->counts()[shape.tokens_bin()];
    census.parts = std::max<int>(census.parts, note->parts);
    census.packs = census.packs || note->packs != 0;
  }
  block.assign(Tables::bytes(shape, 0), {});
  const Tables tables(shape, block.data());
  Counter counter(shape, hosts, notes, census);
  counter.count_rows(alignment, tables);
  counter.count_outward(tables.peers);
  counter.count_own_replies(tables.peers);
  const auto bases = counter.count_others_replies(tables.peers);
  census.relay_bases = std::ssize(bases);
  const auto bytes = std::as_bytes(std::span(bases));
  block.insert(block.end(), bytes.begin(), bytes.end());
  return census;
}

}  // namespace tokenferry::ep
