#pragma once

#include <optional>
#include <span>
#include <string>

namespace tokenferry::plan {

inline constexpr int kMaxRanks = 65536;

/// One direction of a link. The other is taken to be as fast, and independent.
struct Link {
  double gb_s = 0;        ///< Nominal, in 10^9 bytes a second.
  double efficiency = 1;  ///< The share of that which an exchange reaches.
  double latency_us = 0;
  double row_ns = 0;    ///< What sending one row over it costs the engine, whatever its size.
  int shared_by = 1;    ///< This many consecutive ranks of a host share one. 0 is all of them.
  bool staged = false;  ///< Its rows pass through host memory, so they cross the host link too.

  [[nodiscard]] double bytes_per_us() const { return gb_s * efficiency * 1e3; }
};

/// A co-processor that moves the rows in place of the compute units, at no cost a row.
struct Offload {
  std::string name;
  double launch_us = 0;
  int max_ranks = kMaxRanks;  ///< Larger groups fall back to the compute units.
};

/// Two domains: the ranks of a host, and the network between hosts.
struct Topology {
  std::string name;
  int ranks_per_host = 1;  ///< Of a full host. The cost model is given the actual numbers.
  Link local;
  Link network;
  std::optional<Link> host_link;  ///< Between a device and host memory.
  bool full_mesh = false;         ///< `local` joins each pair of ranks, not a rank and a switch.
  bool one_fabric = false;        ///< Rows for other hosts leave through the local link too.
  bool pipelined = true;          ///< The links work at the same time, not in turn.
  double launch_us = 0;           ///< Of each hop: starting it, and waiting for every peer.
  std::optional<Offload> offload;
};

/// Throws InvalidArgument for a value that no machine has. Names are those of the topology file.
void check(const char* operation, const Topology& topology);

/// The sum of `hosts`, the ranks of each host. Throws InvalidArgument for an empty host.
int count_ranks(const char* operation, std::span<const int> hosts);

}  // namespace tokenferry::plan
