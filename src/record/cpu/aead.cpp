#include "record/cpu/aead.hpp"

#include <openssl/evp.h>

#include <array>
#include <utility>

#include "core/secret_memory.hpp"
#include "record/openssl.hpp"

namespace tokenferry::record {
namespace {

constexpr const char* kName = "ChaCha20-Poly1305";

}  // namespace

Aead::Aead() : context_(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free) {
  check_openssl(context_ && EVP_CipherInit_ex2(context_.get(), EVP_chacha20_poly1305(), nullptr,
                                               nullptr, 1, nullptr) == 1,
                kName);
}

void Aead::run(const Message& message, void* out, bool sealing) {
  keyed_ = true;
  const auto add = [&](std::span<const std::byte> bytes, void* to) {
    int written = 0;
    return bytes.empty() ||
           EVP_CipherUpdate(context_.get(), letters(to), &written, letters(bytes.data()),
                            static_cast<int>(bytes.size())) == 1;
  };
  check_openssl(EVP_CipherInit_ex2(context_.get(), nullptr, letters(message.key.data()),
                                   letters(&message.nonce), sealing ? 1 : 0, nullptr) == 1 &&
                    add(message.associated, nullptr) && add(message.text, out),
                kName);
}

Tag Aead::seal(const Message& message, void* out) {
  run(message, out, true);
  Tag tag{};
  int written = 0;
  check_openssl(
      EVP_CipherFinal_ex(context_.get(), letters(out), &written) == 1 &&
          EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_AEAD_GET_TAG, sizeof tag, &tag) == 1,
      kName);
  return tag;
}

bool Aead::open(const Message& message, Tag tag, void* out) {
  run(message, out, false);
  int written = 0;
  check_openssl(EVP_CIPHER_CTX_ctrl(context_.get(), EVP_CTRL_AEAD_SET_TAG, sizeof tag, &tag) == 1,
                kName);
  return EVP_CipherFinal_ex(context_.get(), letters(out), &written) == 1;
}

void Aead::forget_key() {
  if (!std::exchange(keyed_, false)) return;
  constexpr std::array<unsigned char, 32> kZeros{};
  check_openssl(
      EVP_CipherInit_ex2(context_.get(), nullptr, kZeros.data(), kZeros.data(), 1, nullptr) == 1,
      kName);
  wipe_stack();
}

}  // namespace tokenferry::record
