#pragma once

#include <openssl/types.h>

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "record/secret_key.hpp"
#include "tokenferry/credentials.hpp"

namespace tokenferry::fabric {

using TlsContext = std::shared_ptr<SSL_CTX>;

/// Reads the files. What it throws completes the sentence "rank 3 ...".
TlsContext load_credentials(const Credentials& credentials);

/// One end of a mutual TLS 1.3 handshake, whose bytes the caller carries.
class TlsSession {
 public:
  /// The client's hello, the server's answer, and the client's certificate.
  static constexpr int kFlights = 3;

  TlsSession(const TlsContext& context, bool client);

  /// Takes what the peer sent, which may be nothing, and returns what to send.
  std::string step(std::string_view received);

  [[nodiscard]] bool complete() const;
  /// Why this end refused the peer's certificate, or nothing if it did not.
  [[nodiscard]] std::string refusal() const;
  /// Why the handshake is not complete.
  [[nodiscard]] std::string failure() const;

  /// The subject of the peer's certificate, and its SHA-256. For a complete handshake.
  [[nodiscard]] std::pair<std::string, record::Digest> peer() const;
  /// The key of one direction, from the exporter of a complete handshake.
  [[nodiscard]] record::SecretKey key(std::int32_t sender, std::int32_t receiver) const;

 private:
  std::shared_ptr<SSL> ssl_;
  std::string failure_;
};

}  // namespace tokenferry::fabric
