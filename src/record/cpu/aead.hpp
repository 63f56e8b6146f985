#pragma once

#include <openssl/types.h>

#include <cstddef>
#include <memory>
#include <span>

#include "record/format.hpp"

namespace tokenferry::record {

struct Message {
  std::span<const std::uint32_t, 8> key;
  Nonce nonce;
  std::span<const std::byte> associated;
  std::span<const std::byte> text;
};

/// ChaCha20-Poly1305 through OpenSSL, for one thread.
class Aead {
 public:
  Aead();

  Tag seal(const Message& message, void* out);
  /// `out` must not be used unless this is true.
  bool open(const Message& message, Tag tag, void* out);
  /// Wipes the last key from OpenSSL's context and from the stack, which a core dump would hold.
  void forget_key();

 private:
  void run(const Message& message, void* out, bool sealing);

  std::shared_ptr<EVP_CIPHER_CTX> context_;
  bool keyed_ = false;
};

}  // namespace tokenferry::record
