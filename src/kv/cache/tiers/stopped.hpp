#pragma once

#include <optional>

#include "kv/cache/chunk.hpp"

namespace tokenferry::kv {

class RemoteQueue;

/// Erases a tenant in the tiers that no cache has open: each disk tier in or below `disk`, which
/// must be a server's or of the key ring with that id, and the `remote` server, if there is one.
Erasures drop_in_stopped_tiers(const std::optional<std::string>& disk, const record::Digest& ring,
                               const std::shared_ptr<RemoteQueue>& remote, const DropOrder& order);

}  // namespace tokenferry::kv
