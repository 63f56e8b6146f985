#include "kv/cache/tiers/stopped.hpp"

#include <algorithm>
#include <set>

#include "kv/cache/tiers/disk.hpp"
#include "kv/cache/tiers/remote.hpp"

namespace tokenferry::kv {
namespace {

namespace fs = std::filesystem;

constexpr const char* kDropCommand = "cache drop";

/// The folders in or below `top` that have an index or data files. What cannot be read may hold a
/// tier too, so that is a failure.
std::set<fs::path> tier_folders_in(const fs::path& top, Erasure& erasure) {
  if (std::error_code code; fs::directory_iterator(top, code), code) {
    refuse(kDropCommand, "--disk must be a folder that can be read, got ", top.string(), ": ",
           code.message());
  }
  std::set<fs::path> folders;
  std::set<fs::path> seen;  // Links may lead to one folder twice, or in a circle.
  for (std::vector<fs::path> left{top}; !left.empty();) {
    const fs::path path = std::move(left.back());
    left.pop_back();
    try {
      if (!seen.insert(fs::canonical(path)).second || !fs::is_directory(path)) continue;
      for (const fs::path& entry : fs::directory_iterator(path)) {
        if (entry == Catalog::path_in(path) || DiskFiles::is_data_file(entry)) folders.insert(path);
        left.push_back(entry);
      }
    } catch (const fs::filesystem_error& error) {
      // The file system's own folder is closed to all but root.
      if (path.filename() != "lost+found")
        erasure.fail(concat("cannot read ", path.string(), ": ", error.code().message()));
    }
  }
  if (folders.empty() && erasure.failure.empty())
    refuse(kDropCommand, "--disk must hold a disk tier, got ", top.string());
  return folders;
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
    erasure.fail(cause);
  }
}

std::unique_ptr<Tier> open_stopped_disk(const fs::path& folder, const record::Digest& ring) {
  const Catalog::Owner owner = Catalog::owner_in(folder);
  if (owner.sealed != Catalog::kServer.sealed && owner.sealed != Catalog::kUnknown.sealed &&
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
    for (const auto& folder : tier_folders_in(*disk, all["disk"]))
      drop_in_tier([&] { return open_stopped_disk(folder, ring); }, order, all["disk"]);
  }
  if (remote) drop_in_tier([&] { return open_remote(remote, {}); }, order, all["remote"]);
  return all;
}

}  // namespace tokenferry::kv
