#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "record/digest.hpp"

namespace tokenferry::record {

struct TenantKeys {
  Digest naming{};                          ///< Names chunks, and never changes.
  std::map<std::uint32_t, Digest> sealing;  ///< By id. The highest seals, and all open.
};

/// The keys of a key file; docs/formats.md has its format.
class KeyRing {
 public:
  /// Fresh keys for every tenant.
  static KeyRing random();
  /// Keys of zeros, so that every process gives unsealed chunks the same names.
  static KeyRing blank();
  /// Throws InvalidArgument, with the line but nothing from it. `origin` starts the message.
  static KeyRing parse(std::string_view text, const std::string& origin);
  static KeyRing read(const char* operation, const std::string& path);

  /// Throws AccessDenied for a tenant without keys.
  [[nodiscard]] TenantKeys of(const char* operation, const std::string& tenant) const;
  /// Tells rings apart, and reveals no key. Rotating a key does not change it.
  [[nodiscard]] Digest id() const;
  /// Keys the audit log and its pseudonyms, and reveals no other key. Every file that was issued
  /// from one ring has the same, and no rotation or revocation changes it.
  [[nodiscard]] Digest audit_key() const;
  /// The highest id of any sealing key.
  [[nodiscard]] std::uint32_t newest_key() const;

 private:
  struct Listed {
    std::optional<Digest> naming;
    std::map<std::uint32_t, Digest> sealing;
  };

  /// Returns what is wrong with the line, or null.
  const char* add(const std::string& line);

  // No tenant stands for all that are not listed, whose keys are derived.
  std::map<std::optional<std::string>, Listed> tenants_;
};

}  // namespace tokenferry::record
