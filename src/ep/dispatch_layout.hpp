#pragma once

#include <cstdint>
#include <vector>

#include "ep/header.hpp"
#include "plan/hosts.hpp"

// What each rank works out from the headers of a dispatch: how many rows go where, out and back.
namespace tokenferry::ep {

/// Consecutive rows of a buffer, and the rank that they go to or come from.
struct Run {
  int rank = 0;
  std::int64_t first = 0;
  std::int64_t rows = 0;
};

/// The rows that go out to the experts, in a dispatch or a scatter.
struct DispatchRuns {
  /// By origin: its tokens for this rank, in the window of `Run::rank`. That is the origin itself
  /// on this host, and otherwise the rank of this host to which it sent them.
  std::vector<Run> sources;
  std::vector<std::int64_t> needed;  ///< By origin: how many it reads; `invariant` may add.
  std::vector<Run> sends;            ///< From this rank's outbox to other hosts.
  std::vector<Run> receives;         ///< From other hosts into this rank's second window.
  std::int64_t local_rows = 0;       ///< At the start of the outbox, for neighbours.
  std::int64_t received_rows = 0;
};

/// The rows that come back in a combine.
struct CombineRuns {
  std::vector<Run> fetches;         ///< From each neighbour's outbox.
  std::vector<std::int64_t> bases;  ///< By rank: where replies to this one start in what it sent.
  std::vector<Run> sends;           ///< From this rank's outbox to other hosts.
  std::vector<Run> relay_sends;     ///< From its sums for other hosts.
  std::vector<Run> receives;        ///< From other hosts.
  std::int64_t local_rows = 0;      ///< At the start of the outbox, for neighbours.
  std::int64_t received_rows = 0;
};

struct DispatchLayout {
  std::int64_t rows = 0;  ///< Of the batch, with padding.
  bool padded = false;
  std::int64_t group_tokens = 0;
  std::int64_t most_tokens = 0;  ///< From any one rank.
  int parts = 1;
  bool packs = false;
  std::int64_t replies_out = 0;
  std::int64_t replies_in = 0;
  std::int64_t relays = 0;  ///< Sums for other hosts.
  std::int64_t relay_bases = 0;
  DispatchRuns dispatch;
  CombineRuns combine;
};

/// Also makes the `Tables` in `block`, without the peers' addresses. The headers have been checked.
DispatchLayout compute_layout(const Shape& shape, const plan::Hosts& hosts, std::int64_t alignment,
                              Headers headers, std::vector<std::byte>& block);

/// A dispatch's `DispatchRuns::sends`, which follow from this rank's `own` header alone.
std::vector<Run> sends_to_other_hosts(const Shape& shape, const plan::Hosts& hosts,
                                      const Header& own);

/// The rows that a header's sender has for its first `destinations` destinations.
std::int64_t rows_before_destination(const Shape& shape, const Header& header, int destinations);

}  // namespace tokenferry::ep
