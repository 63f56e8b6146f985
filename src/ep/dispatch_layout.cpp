#include "ep/dispatch_layout.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

namespace tokenferry::ep {
namespace {

class Counter {
 public:
  Counter(const Shape& shape, const plan::Hosts& hosts, Headers headers, DispatchLayout& layout)
      : shape_(shape), hosts_(hosts), headers_(headers), self_(shape.rank), layout_(layout) {}

  void count_rows(std::int64_t alignment, const Tables& tables) {
    const int first = shape_.first();
    const int local = shape_.local();
    for (int expert = 0; expert < local; ++expert) {
      const auto offset = static_cast<std::int32_t>(layout_.rows);
      std::int32_t count = 0;
      for (int source = 0; source < shape_.ranks(); ++source) {
        tables.first_rows[(source * local) + expert] = offset + count;
        count += headers_[source]->counts()[first + expert];
      }
      tables.offsets[expert] = offset;
      tables.counts[expert] = count;
      layout_.rows += round_up(count, alignment);
      layout_.padded = layout_.padded || count % alignment != 0;
    }
    tables.offsets[local] = static_cast<std::int32_t>(layout_.rows);
  }

  void count_dispatch_runs(Peer* peers) {
    DispatchRuns& out = layout_.dispatch;
    out.local_rows = rows_before_destination(shape_, *headers_[self_], hosts_.neighbours(self_));
    out.sends = sends_to_other_hosts(shape_, hosts_, *headers_[self_]);
    std::vector<std::int64_t> received(shape_.ranks());  // By the rank of this host.
    for (int rank = 0; rank < shape_.ranks(); ++rank) {
      const Header& header = *headers_[rank];
      Run source{rank, 0, header.counts()[shape_.tokens_bin()]};
      if (!hosts_.together(rank, self_)) {
        const int via = header.relayed != 0 ? hosts_.gateway(rank, self_) : self_;
        source = {via, received[via], tokens_sent(rank, via)};
        add(out.receives, {rank, received[self_], tokens_sent(rank, self_)});
        for (const int member : hosts_.around(self_)) received[member] += tokens_sent(rank, member);
      } else if (rank != self_ && header.by_destination != 0) {
        source = {rank, rows_before_destination(shape_, header, hosts_.send_order(rank, self_)),
                  tokens_sent(rank, self_)};
      }
      out.sources.push_back(source);
      const std::int64_t replies = header.counts()[shape_.reply_bin(self_)];
      const bool exact =
          rank != self_ && hosts_.together(rank, self_) && header.by_destination != 0;
      out.needed.push_back(exact ? tokens_sent(rank, self_) : std::min(replies, source.rows));
      peers[rank].tokens = static_cast<std::int32_t>(source.rows);
      layout_.most_tokens = std::max(layout_.most_tokens, source.rows);
    }
    out.received_rows = received[self_];
  }

  /// An outbox holds replies by the send order of the rank that collects them, then by origin.
  void count_own_replies(Peer* peers) {
    CombineRuns& back = layout_.combine;
    std::vector<int> origins(shape_.ranks());
    std::iota(origins.begin(), origins.end(), 0);
    std::ranges::sort(origins, {},
                      [&](int origin) { return std::pair(send_order(self_, origin), origin); });
    for (const int origin : origins) {
      const Run run{origin, layout_.replies_out, replies(self_, origin)};
      peers[origin].first_reply = static_cast<std::int32_t>(run.first);
      layout_.replies_out += run.rows;
      if (hosts_.together(collector(self_, origin), self_)) {
        back.local_rows += run.rows;
      } else {
        add(back.sends, run);
      }
    }
  }

  /// Returns `Tables::relay_bases`.
  std::vector<std::int32_t> count_others_replies(Peer* peers) {
    CombineRuns& back = layout_.combine;
    std::vector<std::int32_t> bases;
    for (int origin = 0; origin < shape_.ranks(); ++origin) {
      peers[origin].first_relay = -1;
      if (origin == self_ || collector(self_, origin) != self_) continue;
      peers[origin].first_relay = static_cast<std::int32_t>(layout_.relays);
      peers[origin].relay_bases = static_cast<std::int32_t>(bases.size());
      bases.resize(bases.size() + hosts_.neighbours(self_));
      layout_.relays += add(back.relay_sends, {origin, layout_.relays, tokens_sent(origin, self_)});
    }
    back.bases.resize(shape_.ranks());
    for (int from = 0; from < shape_.ranks(); ++from) {
      if (from == self_) continue;
      if (hosts_.together(from, self_)) {
        count_fetch(from, peers, bases);
      } else {
        const std::int64_t rows = summed(self_) ? tokens_sent(self_, from) : replies(from, self_);
        back.bases[from] = back.received_rows;
        back.received_rows += add(back.receives, {from, back.received_rows, rows});
      }
    }
    for (int from = 0; from < shape_.ranks(); ++from) {
      if (!hosts_.together(from, self_)) back.bases[from] = back.bases[collector_there(from)];
    }
    layout_.replies_in += back.received_rows;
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
        run.first +=
            send_order(from, origin) < hosts_.send_order(from, self_) ? replies(from, origin) : 0;
        continue;
      }
      if (origin == self_) {
        layout_.combine.bases[from] = run.rows;
      } else {
        bases[peers[origin].relay_bases + hosts_.send_order(self_, from)] =
            static_cast<std::int32_t>(run.rows);
      }
      run.rows += replies(from, origin);
    }
    layout_.replies_in += add(layout_.combine.fetches, run);
  }

  [[nodiscard]] std::int64_t tokens_sent(int from, int to) const {
    return headers_[from]->counts()[shape_.destination_bin(hosts_.send_order(from, to))];
  }

  /// Whether each other host adds up its replies to `origin`.
  [[nodiscard]] bool summed(int origin) const {
    return headers_[origin]->relayed != 0 && !shape_.invariant;
  }

  /// The rank that takes `from`'s replies to `origin`.
  [[nodiscard]] int collector(int from, int origin) const {
    return summed(origin) && !hosts_.together(from, origin) ? hosts_.gateway(origin, from) : origin;
  }

  /// The rank from which this one gets the replies of `from`, which is on another host.
  [[nodiscard]] int collector_there(int from) const {
    return summed(self_) ? hosts_.gateway(self_, from) : from;
  }

  [[nodiscard]] int send_order(int from, int origin) const {
    return hosts_.send_order(from, collector(from, origin));
  }

  /// Those that pass through `from`'s outbox: a rank adds its own rows as they are.
  [[nodiscard]] std::int64_t replies(int from, int origin) const {
    return collector(from, origin) == from ? 0 : headers_[origin]->counts()[shape_.reply_bin(from)];
  }

  const Shape& shape_;
  const plan::Hosts& hosts_;
  Headers headers_;
  int self_;
  DispatchLayout& layout_;
};

}  // namespace

std::int64_t rows_before_destination(const Shape& shape, const Header& header, int destinations) {
  const std::int32_t* first = header.counts() + shape.destination_bin(0);
  return std::accumulate(first, first + destinations, std::int64_t{0});
}

std::vector<Run> sends_to_other_hosts(const Shape& shape, const plan::Hosts& hosts,
                                      const Header& own) {
  std::vector<Run> sends;
  std::int64_t first = rows_before_destination(shape, own, hosts.neighbours(shape.rank));
  for (const int rank : hosts.remote(shape.rank)) {
    const std::int64_t rows =
        own.counts()[shape.destination_bin(hosts.send_order(shape.rank, rank))];
    if (rows > 0) sends.push_back({rank, first, rows});
    first += rows;
  }
  return sends;
}

DispatchLayout compute_layout(const Shape& shape, const plan::Hosts& hosts, std::int64_t alignment,
                              Headers headers, std::vector<std::byte>& block) {
  DispatchLayout layout;
  for (const Header* header : headers) {
    layout.group_tokens += header->counts()[shape.tokens_bin()];
    layout.parts = std::max<int>(layout.parts, header->parts);
    layout.packs = layout.packs || header->packs != 0;
  }
  block.assign(Tables::bytes(shape, 0), {});
  const Tables tables(shape, block.data());
  Counter counter(shape, hosts, headers, layout);
  counter.count_rows(alignment, tables);
  counter.count_dispatch_runs(tables.peers);
  counter.count_own_replies(tables.peers);
  const auto bases = counter.count_others_replies(tables.peers);
  layout.relay_bases = std::ssize(bases);
  const auto bytes = std::as_bytes(std::span(bases));
  block.insert(block.end(), bytes.begin(), bytes.end());
  return layout;
}

}  // namespace tokenferry::ep
