#pragma once

#include <optional>

#include "kv/cache/chunk.hpp"

// Erasing a tenant, for a store and for `tokenferry cache drop`.
namespace tokenferry::kv {

class RemoteQueue;

/// Under names such as "disk_chunks".
std::map<std::string, std::int64_t> counts_of(const Erasures& erasures);
/// Why some of the tenant's KV may stay, or nothing. `remedy` erases unattributed chunks.
std::string shortfall_of(const Erasures& erasures, const char* remedy);
void audit_drop(const std::string& tenant, const Erasures& erasures);

/// A cache server, or else the tiers of stores and servers that have stopped.
struct DropTarget {
  std::optional<std::string> socket{};
  std::optional<std::string> disk{};  ///< With all folders in it, such as those of shards.
  std::shared_ptr<RemoteQueue> remote{};
};

/// Any key file of the ring will do. None is for stores that had none.
Erasures drop_without_store(const DropTarget& target, const std::string& tenant,
                            const std::optional<std::string>& key_file, bool unattributed);

}  // namespace tokenferry::kv
