#include "fabric/network/tls.hpp"

#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <array>

#include "record/openssl.hpp"

namespace tokenferry::fabric {
namespace {

using record::check_openssl;
using record::letters;
using record::openssl_reason;

template <class Load>
void load(const char* what, const std::string& path, const Load& call) {
  if (path.find('\0') != std::string::npos)
    throw Error(concat("has a null character in the path of its ", what));
  if (call(path.c_str()) != 1)
    throw Error(concat("cannot use its ", what, " ", path, ": ", openssl_reason()));
}

void allow(X509_VERIFY_PARAM* rules, const std::vector<std::string>& names) {
  // To OpenSSL no name, or an empty one, allows every peer, and a leading dot a whole domain.
  if (names.empty()) throw Error("must have at least one of allowed_names, but has none");
  X509_VERIFY_PARAM_set_hostflags(rules, X509_CHECK_FLAG_NO_WILDCARDS);
  for (const std::string& name : names) {
    if (name.empty() || name.front() == '.' || name.find('\0') != std::string::npos ||
        X509_VERIFY_PARAM_add1_host(rules, name.data(), name.size()) != 1) {
      throw Error(concat("must have whole DNS names in allowed_names, but has '", name, "'"));
    }
  }
}

}  // namespace

TlsContext load_credentials(const Credentials& credentials) {
  ERR_clear_error();
  TlsContext owned(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX* context = owned.get();
  // With one group a server never asks for a second hello, so the number of flights is fixed.
  check_openssl(context != nullptr && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
                    SSL_CTX_set1_groups_list(context, "X25519") == 1 &&
                    SSL_CTX_set_num_tickets(context, 0) == 1,
                "setting up TLS");
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  // The default asks at the terminal.
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return -1; });
  allow(SSL_CTX_get0_param(context), credentials.allowed_names);
  load("certificate", credentials.certificate,
       [&](const char* path) { return SSL_CTX_use_certificate_chain_file(context, path); });
  load("key", credentials.key, [&](const char* path) {
    return SSL_CTX_use_PrivateKey_file(context, path, SSL_FILETYPE_PEM) == 1
               ? SSL_CTX_check_private_key(context)
               : 0;
  });
  load("ca", credentials.ca,
       [&](const char* path) { return SSL_CTX_load_verify_file(context, path); });
  return owned;
}

TlsSession::TlsSession(const TlsContext& context, bool client)
    : ssl_(SSL_new(context.get()), SSL_free) {
  check_openssl(ssl_ != nullptr, "starting TLS");
  SSL_set_bio(ssl_.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  check_openssl(SSL_get_rbio(ssl_.get()) != nullptr && SSL_get_wbio(ssl_.get()) != nullptr,
                "starting TLS");
  (client ? SSL_set_connect_state : SSL_set_accept_state)(ssl_.get());
}

std::string TlsSession::step(std::string_view received) {
  if (!failure_.empty() || complete()) return {};
  SSL* ssl = ssl_.get();
  ERR_clear_error();  // `SSL_get_error` looks at the thread's queue.
  const auto size = static_cast<int>(received.size());
  check_openssl(size == 0 || BIO_write(SSL_get_rbio(ssl), received.data(), size) == size, "TLS");
  const int result = SSL_do_handshake(ssl);
  if (result != 1 && SSL_get_error(ssl, result) != SSL_ERROR_WANT_READ) failure_ = openssl_reason();
  std::string reply(BIO_ctrl_pending(SSL_get_wbio(ssl)), '\0');
  BIO_read(SSL_get_wbio(ssl), reply.data(), static_cast<int>(reply.size()));
  return reply;
}

bool TlsSession::complete() const { return SSL_is_init_finished(ssl_.get()) == 1; }

std::string TlsSession::refusal() const {
  switch (const auto result = SSL_get_verify_result(ssl_.get())) {
    case X509_V_OK:
      return {};
    case X509_V_ERR_HOSTNAME_MISMATCH:
      return "it has none of allowed_names";
    case X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY:
    case X509_V_ERR_SELF_SIGNED_CERT_IN_CHAIN:
    case X509_V_ERR_DEPTH_ZERO_SELF_SIGNED_CERT:
    case X509_V_ERR_CERT_SIGNATURE_FAILURE:
      return "it is not signed by the trusted ca";
    default:
      return X509_verify_cert_error_string(result);
  }
}

std::string TlsSession::failure() const {
  return failure_.empty() ? "the handshake broke off" : failure_;
}

std::pair<std::string, record::Digest> TlsSession::peer() const {
  const X509* certificate = SSL_get0_peer_certificate(ssl_.get());
  record::Digest fingerprint{};
  std::array<char, 256> subject{};
  check_openssl(
      certificate != nullptr &&
          X509_digest(certificate, EVP_sha256(), letters(fingerprint.data()), nullptr) == 1 &&
          X509_NAME_oneline(X509_get_subject_name(certificate), subject.data(),
                            static_cast<int>(subject.size())) != nullptr,
      "reading a certificate");
  return {subject.data(), fingerprint};
}

record::SecretKey TlsSession::key(std::int32_t sender, std::int32_t receiver) const {
  constexpr std::string_view kLabel = "EXPORTER-tokenferry-channel";
  const std::array ends{sender, receiver};
  return with_wiped_stack([&] {
    record::Digest key;
    check_openssl(
        SSL_export_keying_material(ssl_.get(), letters(key.data()), key.size(), kLabel.data(),
                                   kLabel.size(), letters(ends.data()), sizeof ends, 1) == 1,
        "exporting a key");
    return record::SecretKey(key);
  });
}

}  // namespace tokenferry::fabric
