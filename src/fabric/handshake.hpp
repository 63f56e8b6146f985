#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "fabric/gather.hpp"
#include "fabric/local/window.hpp"
#include "plan/hosts.hpp"
#include "tokenferry/collective.hpp"

namespace tokenferry::fabric {

/// Names and values that all ranks must share. Neither holds a space.
using Settings = std::vector<std::pair<std::string, std::string>>;

struct HandshakeOptions {
  const char* operation;  ///< Names the caller in errors.
  Settings settings;
  std::int64_t box_bytes;
  Seconds timeout;
  /// Whether this rank has credentials. GPUs then exchange no plain rows through host memory.
  bool sealed = false;
  /// Ranks with different names count as being on different hosts, wherever they run.
  std::string host_name{};
};

/// What the handshake has found out about a group.
struct Bootstrap {
  plan::Hosts hosts;
  std::vector<std::shared_ptr<Window>> boxes;  ///< A control window of each rank of this host.
  Window::Kind data_kind;                      ///< The fastest kind that all of those can read.
  bool sealed;                                 ///< Whether any rank has credentials.
  std::uint64_t id = 0;                        ///< Random, and the same on all ranks.
  /// Names this rank's host. Unlike `hosts`, it owes nothing to what has crossed the network.
  Text own_host{};
};

/// Checks that the ranks agree, finds their hosts, and maps the boxes of this one. Whatever fails
/// on one rank throws on all.
Bootstrap handshake(Collective& collective, device::Backend& backend,
                    const HandshakeOptions& options);

}  // namespace tokenferry::fabric
