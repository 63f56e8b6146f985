#include "record/cpu/aead.hpp"

#include <openssl/evp.h>

#include <algorithm>
#include <utility>

#include "core/fork_guard.hpp"
#include "core/secret_memory.hpp"
#include "record/openssl.hpp"

namespace tokenferry::record {
namespace {

constexpr const char* kName = "authenticated encryption";

void add_bytes(EVP_CIPHER_CTX* context, std::span<const std::byte> bytes, void* to) {
  int written = 0;
  check_openssl(
      bytes.empty() || EVP_CipherUpdate(context, letters(to), &written, letters(bytes.data()),
                                        static_cast<int>(bytes.size())) == 1,
      kName);
}

}  // namespace

EVP_CIPHER_CTX* Aead::begin(const Message& message, bool sealing) {
  const bool aes = message.cipher == Cipher::aes256_gcm;
  auto& [context, keyed] = contexts_[aes ? 1 : 0];
  if (!context) {
    const ForkGuard guard;  // OpenSSL looks the cipher up under process-wide locks.
    std::shared_ptr<EVP_CIPHER_CTX> made(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free);
    const EVP_CIPHER* cipher = aes ? EVP_aes_256_gcm() : EVP_chacha20_poly1305();
    check_openssl(made && EVP_CipherInit_ex2(made.get(), cipher, nullptr, nullptr, 1, nullptr) == 1,
                  kName);
    context = std::move(made);
  }
  keyed = true;
  check_openssl(EVP_CipherInit_ex2(context.get(), nullptr, letters(message.key.data()),
                                   letters(&message.nonce), sealing ? 1 : 0, nullptr) == 1,
                kName);
  add_bytes(context.get(), message.associated, nullptr);
  return context.get();
}

Tag Aead::seal(const Message& message, void* out) {
  EVP_CIPHER_CTX* context = begin(message, true);
  add_bytes(context, message.text, out);
  Tag tag{};
  int written = 0;
  check_openssl(EVP_CipherFinal_ex(context, letters(out), &written) == 1 &&
                    EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_GET_TAG, sizeof tag, &tag) == 1,
                kName);
  return tag;
}

bool Aead::open(const Message& message, Tag tag, void* out) {
  EVP_CIPHER_CTX* context = begin(message, false);
  std::ranges::copy(message.text, static_cast<std::byte*>(out));
  add_bytes(context, {static_cast<const std::byte*>(out), message.text.size()}, out);
  int written = 0;
  check_openssl(EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_SET_TAG, sizeof tag, &tag) == 1, kName);
  return EVP_CipherFinal_ex(context, letters(out), &written) == 1;
}

void Aead::forget_key() {
  constexpr std::array<unsigned char, 32> kZeros{};
  for (auto& [context, keyed] : contexts_) {
    if (!std::exchange(keyed, false)) continue;
    check_openssl(
        EVP_CipherInit_ex2(context.get(), nullptr, kZeros.data(), kZeros.data(), 1, nullptr) == 1,
        kName);
    wipe_stack();
  }
}

}  // namespace tokenferry::record
