#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tokenferry/errors.hpp"

// Key files; docs/guides/keys.md is the manual. Only its owner can read a file that is written
// here. A call that takes `administrator` throws AccessDenied if that file has another role. A call
// that changes a file replaces it in one step, under a lock, so calls from several processes all
// count.
namespace tokenferry {

enum class KeyRole : std::uint8_t { administrator, worker, auditor };

/// What a key file holds, without its secrets.
struct KeyFileSummary {
  struct Tenant {
    std::optional<std::string> name;  ///< None stands for all that are neither listed nor revoked.
    std::vector<std::uint32_t> key_ids;
  };

  KeyRole role;
  std::string ring;          ///< In hexadecimal. Files that were issued from one have the same.
  std::uint32_t generation;  ///< Rises with each change to the administrator's file.
  std::vector<Tenant> tenants;
  std::vector<std::string> revoked;
};

/// Writes an administrator's file with fresh keys for every tenant. It overwrites nothing.
void generate_key_file(const std::string& path);

/// Writes a file with these tenants' keys alone. It overwrites only a worker's file of this ring.
void issue_worker_key_file(const std::string& administrator, const std::string& path,
                           const std::vector<std::string>& tenants);
/// Writes a file that verifies audit logs and opens no KV. It overwrites only another such file of
/// this ring.
void issue_auditor_key_file(const std::string& administrator, const std::string& path);

/// Adds a sealing key for these tenants, or for all. What is stored stays readable.
void rotate_keys(const std::string& administrator,
                 const std::optional<std::vector<std::string>>& tenants);
/// Gives these tenants, or all that are not revoked, fresh keys in place of all they had. What they
/// have stored is no longer found. A tenant that is named may be new or revoked.
void replace_keys(const std::string& administrator,
                  const std::optional<std::vector<std::string>>& tenants);
/// Removes these tenants' keys, and denies them any that would be derived.
void revoke_tenants(const std::string& administrator, const std::vector<std::string>& tenants);

KeyFileSummary describe_key_file(const std::string& path);

}  // namespace tokenferry
