#pragma once

#include <optional>
#include <vector>

#include "fabric/network/messages.hpp"
#include "fabric/network/wire.hpp"
#include "tokenferry/credentials.hpp"

namespace tokenferry::fabric {

/// This rank's channels, by peer.
struct Channels {
  std::vector<Channel> out;
  std::vector<Channel> in;
};

/// Collective. If any rank has credentials, each pair of ranks shakes hands and the channels have
/// keys. Where a rank has none, cannot read its own or refuses another's, all throw `AccessDenied`.
Channels admit(const char* operation, Wire& wire, const std::optional<Credentials>& credentials);

}  // namespace tokenferry::fabric
