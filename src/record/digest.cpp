#include "record/digest.hpp"

#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <openssl/rand.h>

#include "core/check.hpp"

namespace tokenferry::record {
namespace {

void check_openssl(bool succeeded, const char* what) {
  if (succeeded) return;
  const char* reason = ERR_reason_error_string(ERR_get_error());
  throw Error(
      concat("OpenSSL failed at ", what, ": ", reason != nullptr ? reason : "no reason given"));
}

unsigned char* letters(Digest& digest) { return reinterpret_cast<unsigned char*>(digest.data()); }

}  // namespace

Sha256::Sha256() : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  check_openssl(context_ && EVP_DigestInit_ex2(context_.get(), EVP_sha256(), nullptr) == 1,
                "SHA-256");
}

void Sha256::add(std::span<const std::byte> bytes) {
  check_openssl(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1, "SHA-256");
}

Digest Sha256::finish() {
  Digest digest;
  // Naming no algorithm keeps the current one, and spares a look-up.
  check_openssl(EVP_DigestFinal_ex(context_.get(), letters(digest), nullptr) == 1 &&
                    EVP_DigestInit_ex2(context_.get(), nullptr, nullptr) == 1,
                "SHA-256");
  return digest;
}

Digest hmac_sha256(const Digest& key, std::span<const std::byte> message) {
  Digest digest;
  check_openssl(HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
                     reinterpret_cast<const unsigned char*>(message.data()), message.size(),
                     letters(digest), nullptr) != nullptr,
                "HMAC");
  return digest;
}

Digest random_key() {
  Digest key;
  check_openssl(RAND_priv_bytes(letters(key), static_cast<int>(key.size())) == 1, "drawing a key");
  return key;
}

}  // namespace tokenferry::record
