#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "record/secret_key.hpp"
#include "tokenferry/keys.hpp"

namespace tokenferry::record {

struct TenantKeys {
  SecretKey naming;                            ///< Names chunks, and no rotation changes it.
  std::map<std::uint32_t, SecretKey> sealing;  ///< By id. The highest seals, and all open.
};

/// The keys of a key file; docs/reference/formats.md has its format.
class KeyRing {
 public:
  using Tenants = std::vector<std::string>;

  /// Fresh keys for every tenant.
  static KeyRing random();
  /// Keys of zeros, so that every process gives unsealed chunks the same names.
  static KeyRing blank();
  /// Throws InvalidArgument, with the line but nothing from it. `origin` starts the message.
  static KeyRing parse(std::string_view text, const std::string& origin);
  static KeyRing read(const char* operation, const std::string& path);

  /// Throws AccessDenied for a tenant without keys.
  [[nodiscard]] TenantKeys of(const char* operation, const std::string& tenant) const;
  /// Tells rings apart, and reveals no key. Like `audit_key`, it never changes.
  [[nodiscard]] Digest id() const { return id_; }
  /// Keys the audit log and its pseudonyms, and reveals no other key. Every file that was issued
  /// from one ring has the same, and no rotation or revocation changes it. Keep it in a SecretKey.
  [[nodiscard]] Digest audit_key() const { return audit_.bytes(); }
  /// No sealing key of the ring had a higher id when this file was written. Each change takes the
  /// next number as the id of all keys that it adds, so a file has every key of its own tenants up
  /// to this id, whichever tenants were rotated.
  [[nodiscard]] std::uint32_t generation() const { return generation_; }
  [[nodiscard]] KeyRole role() const { return role_; }
  [[nodiscard]] KeyFileSummary summary() const;
  /// In the newest version of the format. The comments of `earlier` come first.
  [[nodiscard]] SecretVector<char> text(std::string_view earlier = {}) const;

  // The rings that an administrator makes from this one; tokenferry/keys.hpp has their meanings.
  [[nodiscard]] KeyRing for_worker(const char* operation, const Tenants& tenants) const;
  [[nodiscard]] KeyRing for_auditor(const char* operation) const;
  [[nodiscard]] KeyRing rotated(const char* operation, const std::optional<Tenants>& tenants) const;
  [[nodiscard]] KeyRing replaced(const char* operation,
                                 const std::optional<Tenants>& tenants) const;
  [[nodiscard]] KeyRing revoking(const char* operation, const Tenants& tenants) const;

 private:
  friend class KeyParser;

  /// For version 1, which lists neither the id nor the audit key.
  void derive_identity();
  /// Why the tenant has no keys, or null.
  [[nodiscard]] const char* denial(const std::string& tenant) const;
  /// As `of`, but the error shows the name, which a store's errors must not.
  [[nodiscard]] TenantKeys of_named(const char* operation, const std::string& tenant) const;
  void require_administrator(const char* operation) const;
  [[nodiscard]] KeyRing issued(const char* operation, KeyRole role) const;
  [[nodiscard]] KeyRing next_generation(const char* operation) const;

  KeyRole role_ = KeyRole::administrator;
  Digest id_{};
  SecretKey audit_;
  std::uint32_t generation_ = 1;
  // No tenant stands for all that are neither listed nor revoked, whose keys are derived.
  std::map<std::optional<std::string>, TenantKeys> tenants_;
  std::set<std::string> revoked_;
};

/// As the key file spells it.
std::string_view name_of(KeyRole role);

}  // namespace tokenferry::record
