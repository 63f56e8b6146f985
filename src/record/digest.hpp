#pragma once

#include <openssl/types.h>

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace tokenferry::record {

using Digest = std::array<std::byte, 32>;

/// SHA-256 that is cheap to use many times over.
class Sha256 {
 public:
  Sha256();

  void add(std::span<const std::byte> bytes);
  /// Also starts the next digest.
  Digest finish();

 private:
  std::shared_ptr<EVP_MD_CTX> context_;
};

Digest hmac_sha256(const Digest& key, std::span<const std::byte> message);

Digest hkdf_sha256(const Digest& key, const Digest& salt, std::string_view purpose);

/// Poly1305 under a key that is no secret: a fast check against accidents.
std::array<std::byte, 16> checksum(const Digest& key, std::span<const std::byte> bytes);

std::string to_hex(std::span<const std::byte> bytes);

/// OpenSSL reseeds its generator in a forked child.
Digest random_key();

}  // namespace tokenferry::record
