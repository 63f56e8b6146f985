#include "record/digest.hpp"

#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/kdf.h>
#include <openssl/rand.h>

#include "core/fork_guard.hpp"
#include "record/openssl.hpp"

namespace tokenferry::record {

// OpenSSL takes process-wide locks as it looks an algorithm up, so those calls hold a ForkGuard.

Sha256::Sha256() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  const ForkGuard guard;
  check_openssl(context_ && EVP_DigestInit_ex2(context_.get(), EVP_sha256(), nullptr) == 1,
                "SHA-256");
}

void Sha256::add(std::span<const std::byte> bytes) {
  check_openssl(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1, "SHA-256");
}

Digest Sha256::finish() {
  Digest digest;
  // Naming no algorithm keeps the current one, and spares a look-up.
  check_openssl(EVP_DigestFinal_ex(context_.get(), letters(digest.data()), nullptr) == 1 &&
                    EVP_DigestInit_ex2(context_.get(), nullptr, nullptr) == 1,
                "SHA-256");
  return digest;
}

Digest hmac_sha256(const Digest& key, std::span<const std::byte> message) {
  const ForkGuard guard;
  Digest digest;
  check_openssl(
      HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()), letters(message.data()),
           message.size(), letters(digest.data()), nullptr) != nullptr,
      "HMAC");
  return digest;
}

Digest hkdf_sha256(const Digest& key, const Digest& salt, std::string_view purpose) {
  const ForkGuard guard;
  const std::shared_ptr<EVP_PKEY_CTX> owned(EVP_PKEY_CTX_new_id(EVP_PKEY_HKDF, nullptr),
                                            EVP_PKEY_CTX_free);
  EVP_PKEY_CTX* context = owned.get();
  Digest derived;
  std::size_t length = derived.size();
  check_openssl(context != nullptr && EVP_PKEY_derive_init(context) == 1 &&
                    EVP_PKEY_CTX_set_hkdf_md(context, EVP_sha256()) == 1 &&
                    EVP_PKEY_CTX_set1_hkdf_key(context, letters(key.data()), sizeof key) == 1 &&
                    EVP_PKEY_CTX_set1_hkdf_salt(context, letters(salt.data()), sizeof salt) == 1 &&
                    EVP_PKEY_CTX_add1_hkdf_info(context, letters(purpose.data()),
                                                static_cast<int>(purpose.size())) == 1 &&
                    EVP_PKEY_derive(context, letters(derived.data()), &length) == 1,
                "HKDF");
  return derived;
}

std::array<std::byte, 16> checksum(const Digest& key, std::span<const std::byte> bytes) {
  const ForkGuard guard;
  std::array<std::byte, 16> sum{};
  check_openssl(EVP_Q_mac(nullptr, "POLY1305", nullptr, nullptr, nullptr, key.data(), key.size(),
                          letters(bytes.data()), bytes.size(), letters(sum.data()), sum.size(),
                          nullptr) != nullptr,
                "Poly1305");
  return sum;
}

std::string to_hex(std::span<const std::byte> bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const std::byte part : bytes) {
    text += kDigits[std::to_integer<std::size_t>(part >> 4U)];
    text += kDigits[std::to_integer<std::size_t>(part) % 16];
  }
  return text;
}

Digest random_key() {
  const ForkGuard guard;
  Digest key;
  check_openssl(RAND_priv_bytes(letters(key.data()), static_cast<int>(key.size())) == 1,
                "drawing a key");
  return key;
}

}  // namespace tokenferry::record
