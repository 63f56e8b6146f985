#include "kv/cache/tiers/stopped.hpp"

#include <algorithm>

#include "kv/cache/tiers/disk.hpp"
#include "kv/cache/tiers/remote.hpp"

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
    // A folder that cannot be read may hold a tier, unless it is the file system's own.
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
                                        const record::Digest& ring) {
  const Catalog::Owner owner = Catalog::owner_in(folder).value_or(Catalog::kServer);
  if (owner.sealed != Catalog::kServer.sealed &&
      !std::equal(owner.ring.begin(), owner.ring.end(), ring.begin())) {
    throw AccessDenied(concat(folder.string(), " was written under another key file"));
  }
  try {
    return open_disk({folder, owner, std::nullopt, 1, kDiskBlock}, {});
  } catch (const Catalog::InUse&) {
    throw Error(concat(folder.string(), " is in use; stop its store, or ask its server"));
  }
}

}  // namespace

Erasures drop_in_stopped_tiers(const std::optional<std::string>& disk, const record::Digest& ring,
                               const std::shared_ptr<RemoteQueue>& remote, const DropOrder& order) {
  Erasures all;
  if (disk) {
    for (const auto& folder : tier_folders_in(*disk))
      drop_in_tier([&] { return open_stopped_disk(folder, ring); }, order, all["disk"]);
  }
  if (remote) drop_in_tier([&] { return open_remote(remote, {}); }, order, all["remote"]);
  return all;
}

}  // namespace tokenferry::kv
