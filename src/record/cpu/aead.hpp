#pragma once

#include <openssl/types.h>

#include <array>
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
  Cipher cipher = Cipher::chacha20_poly1305;
};

/// The two ciphers through OpenSSL, for one thread.
class Aead {
 public:
  /// Nobody else may write `out` meanwhile, since the tag covers what is read back from there.
  Tag seal(const Message& message, void* out);
  /// `out` must not be used unless this is true. The text is read only once, so it may change.
  bool open(const Message& message, Tag tag, void* out);
  /// Wipes the last keys from OpenSSL's contexts and from the stack, which a core dump would hold.
  void forget_key();

 private:
  struct Context {
    std::shared_ptr<EVP_CIPHER_CTX> openssl;
    bool keyed = false;
  };

  /// Sets the key and the nonce, and takes the associated data.
  EVP_CIPHER_CTX* begin(const Message& message, bool sealing);

  std::array<Context, 2> contexts_;  // By cipher, each made at its first use.
};

}  // namespace tokenferry::record
