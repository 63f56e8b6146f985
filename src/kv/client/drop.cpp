#include "kv/client/drop.hpp"

#include <algorithm>

#include "kv/cache/server/connection.hpp"
#include "kv/cache/tiers/disk.hpp"
#include "kv/cache/tiers/remote.hpp"
#include "observe/audit_line.hpp"
#include "observe/hooks.hpp"

namespace tokenferry::kv {
namespace {

constexpr const char* kDropCommand = "cache drop";

std::vector<std::filesystem::path> tier_folders_in(const std::filesystem::path& top) try {
  std::vector<std::filesystem::path> folders;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(
           top, std::filesystem::directory_options::follow_directory_symlink |
                    std::filesystem::directory_options::skip_permission_denied)) {
    const auto folder = entry.path().parent_path();
    if (entry.path() == Catalog::path_in(folder)) folders.push_back(folder);
    // That of a file system's root belongs to root, and holds no tier.
    if (entry.is_directory() && entry.path().filename() != "lost+found")
      const std::filesystem::directory_iterator readable(entry.path());
  }
  if (folders.empty()) refuse(kDropCommand, "--disk must hold a disk tier, got ", top.string());
  return folders;
} catch (const std::filesystem::filesystem_error& error) {
  refuse(kDropCommand, "--disk must be a folder that can be read, got ", error.path1().string(),
         ": ", error.code().message());
}

/// A failure is noted, so that the other tiers are still erased.
template <class Open>
void drop_in_tier(const Open& open, const DropOrder& order, Erasure& erasure) {
  try {
    const std::unique_ptr<Tier> tier = open();
    tier->drop(order, erasure);
    tier->close();
  } catch (const std::exception& error) {
    std::string_view cause = error.what();
    if (cause.starts_with("KVStore: ")) cause.remove_prefix(cause.find(' ') + 1);
    erasure.failure += concat(erasure.failure.empty() ? "" : "; ", cause);
  }
}

std::unique_ptr<Tier> open_stopped_disk(const std::filesystem::path& folder,
                                        const record::KeyRing& ring) {
  const Catalog::Owner owner = Catalog::owner_in(folder).value_or(Catalog::kServer);
  const record::Digest id = ring.id();
  if (owner.sealed != Catalog::kServer.sealed &&
      !std::equal(owner.ring.begin(), owner.ring.end(), id.begin())) {
    throw AccessDenied(concat(folder.string(), " was written under another key file"));
  }
  try {
    return open_disk({folder, owner, std::nullopt, 1, kDiskBlock}, {});
  } catch (const Catalog::InUse&) {
    throw Error(concat(folder.string(), " is in use; stop its store, or ask its server"));
  }
}

}  // namespace

std::map<std::string, std::int64_t> counts_of(const Erasures& erasures) {
  std::map<std::string, std::int64_t> counts;
  for (const auto& [tier, one] : erasures) {
    counts[tier + "_chunks"] = one.chunks;
    counts[tier + "_bytes"] = one.bytes;
    if (one.unattributed > 0) counts[tier + "_unattributed_chunks"] = one.unattributed;
  }
  return counts;
}

std::string shortfall_of(const Erasures& erasures, const char* remedy) {
  std::string text;
  const auto add = [&](const auto&... parts) {
    text += concat(text.empty() ? "" : "; ", parts...);
  };
  for (const auto& [tier, one] : erasures) {
    if (!one.failure.empty()) add(tier, ": ", one.failure);
    if (one.unattributed == 0) continue;
    add(tier, ": ", one.unattributed, " chunks name no tenant, as in release 0.1.0, and stay (",
        remedy, " erases them, whoever's they are)");
  }
  return text;
}

void audit_drop(const std::string& tenant, const Erasures& erasures) {
  if (!observe::on()) return;
  observe::post(
      {observe::Dropped{tenant, counts_of(erasures), shortfall_of(erasures, "").empty()}});
}

Erasures drop_without_store(const DropTarget& target, const std::string& tenant,
                            const std::optional<std::string>& key_file, bool unattributed) {
  const auto ring =
      key_file ? record::KeyRing::read(kDropCommand, *key_file) : record::KeyRing::blank();
  const DropOrder order{pseudonym_of(observe::AuditKeys(ring).pseudonym(tenant)), unattributed};
  Erasures all;
  if (target.socket) all = ask_to_drop(kDropCommand, *target.socket, order);
  if (target.disk) {
    for (const auto& folder : tier_folders_in(*target.disk))
      drop_in_tier([&] { return open_stopped_disk(folder, ring); }, order, all["disk"]);
  }
  if (target.remote)
    drop_in_tier([&] { return open_remote(target.remote, {}); }, order, all["remote"]);
  audit_drop(tenant, all);
  return all;
}

}  // namespace tokenferry::kv
