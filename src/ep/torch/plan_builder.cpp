#include "ep/torch/plan_builder.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace tokenferry::ep {
namespace {

using Indices = std::vector<std::int32_t>;
/// Terms up to the list's end.
using List = std::span<const Term>;

template <class Item>
Slice append(std::vector<Item>& all, const std::vector<Item>& more) {
  all.insert(all.end(), more.begin(), more.end());
  return {std::ssize(all) - std::ssize(more), std::ssize(more)};
}

void add_lists(std::vector<List>& lists, const Term* terms, int width, Run run) {
  for (auto index = run.first; index < run.first + run.rows; ++index) {
    const List full(terms + (index * width), width);
    lists.emplace_back(full.begin(), std::ranges::find_if(full, [](Term t) { return t.row < 0; }));
  }
}

class PlanBuilder {
 public:
  PlanBuilder(const PlanInputs& inputs, GatherPlan& gather_plan)
      : inputs_(inputs),
        args_(inputs.resolved),
        plan_(gather_plan),
        self_(gather_plan.shape.rank),
        ranks_(gather_plan.shape.ranks()),
        relays_(std::ranges::any_of(inputs.headers, [](auto* header) { return header->relayed; })),
        in_pool_(ranks_) {}

  void list_dispatch() {
    plan_.out.pool_rows = plan_.tokens + 1;
    in_pool_[self_].resize(plan_.tokens);
    std::iota(in_pool_[self_].begin(), in_pool_[self_].end(), 0);
    if (ranks_ > 1) send_to_destinations();
    if (relays_) pass_on();
  }

  void list_batch() {
    const Shape& shape = plan_.shape;
    const std::int64_t rows = plan_.layout.rows;
    Indices sources(rows, static_cast<std::int32_t>(plan_.tokens));
    for (std::int64_t number = 0; number < args_.arrivals; ++number) {
      const auto arrival = Arrival::numbered(number, self_, ranks_);
      const std::int32_t* targets = args_.targets + (number * shape.top_k);
      for (int k = 0; k < shape.top_k && targets[k] >= 0; ++k) {
        sources[targets[k]] = in_pool_[arrival.source][arrival.token];
      }
    }
    const auto keep = [&](const std::int32_t* values, std::int64_t count) {
      return append(plan_.indices, Indices(values, values + count));
    };
    plan_.sources = append(plan_.indices, sources);
    plan_.slots = keep(args_.batch_slots, rows);
    plan_.offsets = keep(args_.batch_offsets, shape.local() + 1);
    plan_.counts = keep(args_.batch_counts, shape.local());
    plan_.weights = append(plan_.factors, std::vector(args_.weights, args_.weights + rows));
  }

  void list_combine() {
    const CombineRuns& back = plan_.layout.combine;
    const bool summed = plan_.relayed && !plan_.shape.invariant;
    std::vector<std::int64_t> starts(ranks_);  // Of what each rank sends, in the pool.
    if (ranks_ > 1) {
      Hop& hop = add_hop(plan_.back);
      for (const Run& run : back.fetches) hop.received[run.rank] = run.rows;
      if (!summed) expect(hop, back.receives);
      allocate_received(plan_.back, starts);
      send_replies(hop);
    }
    if (relays_ && !plan_.shape.invariant) {
      Hop& hop = add_hop(plan_.back);
      std::vector<List> lists;
      for (const Run& run : back.relay_sends) {
        hop.sent[run.rank] = run.rows;
        add_lists(lists, args_.relays, plan_.shape.top_k, run);
      }
      hop.sums = sums_of(lists, starts);
      if (summed) expect(hop, back.receives);
      allocate_received(plan_.back, starts);
    }
    std::vector<std::int64_t> bases(ranks_);
    for (int owner = 0; owner < ranks_; ++owner) {
      const bool near = inputs_.hosts.together(owner, self_);
      const int sender = summed && !near ? inputs_.hosts.gateway(self_, owner) : owner;
      bases[owner] = starts[sender] + (near ? back.bases[owner] : 0);
    }
    std::vector<List> lists;
    add_lists(lists, args_.totals, plan_.shape.top_k, {self_, 0, plan_.tokens});
    plan_.totals = sums_of(lists, bases);
  }

 private:
  Hop& add_hop(Direction& direction) const {
    Hop& hop = direction.hops.emplace_back();
    hop.sent.resize(ranks_);
    hop.received.resize(ranks_);
    hop.first_row = direction.pool_rows;
    return hop;
  }

  static void expect(Hop& hop, const std::vector<Run>& runs) {
    for (const Run& run : runs) hop.received[run.rank] = run.rows;
  }

  /// Finds room in the pool for what the last hop receives.
  void allocate_received(Direction& direction, std::vector<std::int64_t>& starts) const {
    for (int rank = 0; rank < ranks_; ++rank) {
      const std::int64_t rows = direction.hops.back().received[rank];
      if (rows > 0) starts[rank] = std::exchange(direction.pool_rows, direction.pool_rows + rows);
    }
  }

  [[nodiscard]] const Run& source(int origin) const {
    return plan_.layout.dispatch.sources[origin];
  }

  /// Whether a token that `origin` has sent to this host has an expert on `owner`.
  [[nodiscard]] bool needs(int owner, int origin, std::int64_t token) const {
    const Shape& shape = plan_.shape;
    const std::span slots(args_.tables.peers[origin].slots + (token * shape.top_k), shape.top_k);
    return std::ranges::any_of(slots, [&](const Slot& slot) {
      return slot.expert >= shape.placement.first(owner) &&
             slot.expert < shape.placement.first(owner + 1);
    });
  }

  void send_to_destinations() {
    Hop& hop = add_hop(plan_.out);
    Indices rows;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rank == self_) continue;
      const Run run = run_for(plan_.shape, inputs_.hosts, *inputs_.headers[self_], rank);
      const auto tokens = inputs_.by_destination.subspan(run.first, run.rows);
      rows.insert(rows.end(), tokens.begin(), tokens.end());
      hop.sent[rank] = run.rows;
      in_pool_[rank].resize(source(rank).rows);
      if (source(rank).rank != rank && source(rank).rank != self_) continue;
      hop.received[rank] = source(rank).rows;
      for (auto& row : in_pool_[rank]) row = static_cast<std::int32_t>(plan_.out.pool_rows++);
    }
    hop.rows = append(plan_.indices, rows);
  }

  /// A gateway gives each neighbour the relayed tokens that it needs, by origin.
  void pass_on() {
    Hop& hop = add_hop(plan_.out);
    Indices rows;
    for (const int neighbour : inputs_.hosts.around(self_)) {
      for (int origin = 0; origin < ranks_ && neighbour != self_; ++origin) {
        if (inputs_.hosts.together(origin, self_) || inputs_.headers[origin]->relayed == 0)
          continue;
        const auto [via, first, tokens] = source(origin);
        for (std::int64_t token = 0; token < tokens; ++token) {
          if (via == self_ && needs(neighbour, origin, token)) {
            rows.push_back(in_pool_[origin][token]);
            ++hop.sent[neighbour];
          } else if (via == neighbour && needs(self_, origin, token)) {
            in_pool_[origin][token] = static_cast<std::int32_t>(plan_.out.pool_rows++);
            ++hop.received[neighbour];
          }
        }
      }
    }
    hop.rows = append(plan_.indices, rows);
  }

  /// The layout sorts replies by their collector's send order, but an all-to-all needs rank order.
  void send_replies(Hop& hop) {
    const Shape& shape = plan_.shape;
    std::vector<std::vector<List>> by_collector(ranks_);
    for (int origin = 0; origin < ranks_; ++origin) {
      const Header& header = *inputs_.headers[origin];
      const bool summed =
          header.relayed != 0 && !shape.invariant && !inputs_.hosts.together(origin, self_);
      const int collector = summed ? inputs_.hosts.gateway(origin, self_) : origin;
      if (collector == self_) continue;
      const Run run{collector, args_.tables.peers[origin].first_reply,
                    header.counts()[shape.reply_bin(self_)]};
      add_lists(by_collector[collector], args_.replies, shape.reply_width(), run);
      hop.sent[collector] += run.rows;
    }
    std::vector<List> lists;
    for (const auto& more : by_collector) append(lists, more);
    if (!shape.invariant) {
      hop.sums = sums_of(lists, {});
      return;
    }
    Indices rows;
    for (const List list : lists) rows.push_back(list[0].row);
    hop.rows = append(plan_.indices, rows);
  }

  /// Another rank's row `i` is the pool's row `bases[rank] + i`.
  Sums sums_of(std::span<const List> lists, std::span<const std::int64_t> bases) {
    Sums sums;
    for (std::int64_t first = 0, end = 0; first < std::ssize(lists); first = end) {
      for (std::int64_t terms = 0; end < std::ssize(lists) && terms < inputs_.tile_terms; ++end) {
        terms += std::max<std::int64_t>(1, std::ssize(lists[end]));
      }
      sums.push_back(tile_of(lists.subspan(first, end - first), bases));
      sums.back().first = first;
    }
    return sums;
  }

  SumTile tile_of(std::span<const List> lists, std::span<const std::int64_t> bases) {
    Indices longest(lists.size());
    std::iota(longest.begin(), longest.end(), 0);
    std::ranges::sort(longest, {}, [&](int i) { return std::pair(-std::ssize(lists[i]), i); });
    Indices positions(lists.size());
    for (int position = 0; position < std::ssize(lists); ++position)
      positions[longest[position]] = position;

    SumTile tile;
    Indices own;
    Indices arrived;
    Indices order;  // The pool's are negative at first, since they follow all of the caller's.
    std::vector<float> weights;
    for (std::size_t k = 0; k < lists[longest[0]].size(); ++k) {
      std::int64_t& length = tile.lengths.emplace_back();
      for (; length < std::ssize(lists) && k < lists[longest[length]].size(); ++length) {
        const Term term = lists[longest[length]][k];
        const bool mine = term.rank == self_;
        order.push_back(mine ? static_cast<int>(own.size()) : ~static_cast<int>(arrived.size()));
        (mine ? own : arrived).push_back(term.row + static_cast<int>(mine ? 0 : bases[term.rank]));
        weights.push_back(term.weight);
      }
    }
    for (auto& index : order) index = index >= 0 ? index : static_cast<int>(own.size()) + ~index;
    tile.own = append(plan_.indices, own);
    tile.arrived = append(plan_.indices, arrived);
    if (!own.empty() && !arrived.empty()) tile.order = append(plan_.indices, order);
    tile.positions = append(plan_.indices, positions);
    tile.weights = append(plan_.factors, weights);
    return tile;
  }

  const PlanInputs& inputs_;
  const ResolveArgs& args_;
  GatherPlan& plan_;
  int self_;
  int ranks_;
  bool relays_;
  std::vector<Indices> in_pool_;  // By origin: where each token that it sent lies on the way out.
};

}  // namespace

void build_gather_plan(const PlanInputs& inputs, GatherPlan& gather_plan) {
  PlanBuilder builder(inputs, gather_plan);
  builder.list_dispatch();
  builder.list_batch();
  builder.list_combine();
}

Run run_for(const Shape& shape, const plan::Hosts& hosts, const Header& own, int to) {
  const int send_order = hosts.send_order(shape.rank, to);
  return {to, rows_before_destination(shape, own, send_order),
          own.counts()[shape.destination_bin(send_order)]};
}

}  // namespace tokenferry::ep
