#pragma once

#include <mutex>

#include "kv/cache/chunk.hpp"
#include "observe/audit_line.hpp"
#include "tokenferry/kv_store.hpp"

namespace tokenferry::kv {

/// A store's key ring, which follows its key file at each `reload`. Any thread may call it.
class StoreKeys {
 public:
  /// `tiered` says whether chunks outlive the store.
  StoreKeys(const KVStoreOptions& options, bool tiered);

  [[nodiscard]] std::shared_ptr<const record::KeyRing> ring() const {
    const std::scoped_lock lock(mutex_);
    return ring_;
  }
  /// Also of a tenant without keys.
  [[nodiscard]] Pseudonym pseudonym(const std::string& tenant) const {
    return pseudonym_of(audit_.pseudonym(tenant));
  }

  /// Keeps the keys that it has if the file was a pipe, and with a warning if it is gone. Throws,
  /// and keeps them too, for a file that cannot take their place.
  void reload(const char* operation);

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<const record::KeyRing> ring_;
  observe::AuditKeys audit_;
  std::optional<std::filesystem::path> file_;
  KVStoreOptions::Log log_;
};

}  // namespace tokenferry::kv
