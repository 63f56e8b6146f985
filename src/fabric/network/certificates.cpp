#include <openssl/pem.h>
#include <openssl/rand.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <filesystem>
#include <memory>
#include <set>

#include "core/new_file.hpp"
#include "record/openssl.hpp"
#include "tokenferry/credentials.hpp"

namespace tokenferry {
namespace {

using record::check_openssl;

constexpr const char* kOperation = "certs";
constexpr int kDays = 90;
constexpr int kClockSkewSeconds = 3600;

struct Holder {
  std::shared_ptr<EVP_PKEY> key;
  std::shared_ptr<X509> certificate;
};

/// Without an `issuer` it makes an authority.
Holder issue(const std::string& name, const Holder* issuer) {
  Holder made{{EVP_EC_gen("P-256"), EVP_PKEY_free}, {X509_new(), X509_free}};
  X509* certificate = made.certificate.get();
  const Holder& signer = issuer != nullptr ? *issuer : made;
  std::uint64_t serial = 0;
  check_openssl(
      made.key && certificate != nullptr && X509_set_version(certificate, X509_VERSION_3) == 1 &&
          RAND_bytes(record::letters(&serial), sizeof serial) == 1 &&
          ASN1_INTEGER_set_uint64(X509_get_serialNumber(certificate), serial | 1U) == 1 &&
          X509_gmtime_adj(X509_getm_notBefore(certificate), -kClockSkewSeconds) != nullptr &&
          X509_time_adj_ex(X509_getm_notAfter(certificate), kDays, 0, nullptr) != nullptr &&
          X509_NAME_add_entry_by_NID(X509_get_subject_name(certificate), NID_commonName,
                                     MBSTRING_ASC, record::letters(name.c_str()), -1, -1, 0) == 1 &&
          X509_set_issuer_name(certificate, X509_get_subject_name(signer.certificate.get())) == 1 &&
          X509_set_pubkey(certificate, made.key.get()) == 1,
      "making a certificate");

  X509V3_CTX context{};
  X509V3_set_ctx(&context, signer.certificate.get(), certificate, nullptr, nullptr, 0);
  const auto extend = [&](int kind, const std::string& value) {
    const std::shared_ptr<X509_EXTENSION> extension(
        X509V3_EXT_nconf_nid(nullptr, &context, kind, value.c_str()), X509_EXTENSION_free);
    check_openssl(extension && X509_add_ext(certificate, extension.get(), -1) == 1,
                  "making a certificate");
  };
  extend(NID_subject_key_identifier, "hash");
  if (issuer == nullptr) {
    extend(NID_basic_constraints, "critical,CA:TRUE,pathlen:0");
    extend(NID_key_usage, "critical,keyCertSign");
  } else {
    extend(NID_authority_key_identifier, "keyid");
    extend(NID_basic_constraints, "critical,CA:FALSE");
    extend(NID_key_usage, "critical,digitalSignature");
    extend(NID_ext_key_usage, "serverAuth,clientAuth");
    extend(NID_subject_alt_name, "DNS:" + name);
  }
  check_openssl(X509_sign(certificate, signer.key.get(), EVP_sha256()) > 0, "signing");
  return made;
}

template <class Write>
std::string pem(const Write& write) {
  const std::shared_ptr<BIO> memory(BIO_new(BIO_s_mem()), BIO_free);
  check_openssl(memory && write(memory.get()) == 1, "writing PEM");
  char* text = nullptr;
  const auto size = BIO_get_mem_data(memory.get(), &text);
  return {text, static_cast<std::size_t>(size)};
}

void check_names(const std::vector<std::string>& names) {
  if (names.empty()) refuse(kOperation, "there must be at least one name, got none");
  std::set<std::string> taken{"ca"};
  for (const std::string& name : names) {
    const auto allowed = [](char c) {
      return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
             c == '-' || c == '.';
    };
    if (name.empty() || name.size() > 64 || name[0] == '.' || !std::ranges::all_of(name, allowed)) {
      refuse(kOperation, "a name must be 1 to 64 letters, digits, hyphens and dots, and not start ",
             "with a dot, got '", name, "'");
    }
    if (!taken.insert(name).second)
      refuse(kOperation, "names must differ from each other and from 'ca', got '", name, "'");
  }
}

}  // namespace

void generate_certificates(const std::string& folder, const std::vector<std::string>& names) {
  check_names(names);
  std::error_code code;
  std::filesystem::create_directories(folder, code);
  if (code) fail_system(code.value(), kOperation, ": cannot create ", folder);

  std::vector<std::string> written;
  const auto write = [&](const std::string& name, const std::string& text, mode_t mode) {
    const std::string path = std::filesystem::path(folder) / name;
    write_new_file(kOperation, path, text, mode);
    written.push_back(path);
  };
  const auto save = [&](const std::string& name, const Holder& holder) {
    const auto certificate = [&](BIO* to) {
      return PEM_write_bio_X509(to, holder.certificate.get());
    };
    const auto key = [&](BIO* to) {
      return PEM_write_bio_PrivateKey(to, holder.key.get(), nullptr, nullptr, 0, nullptr, nullptr);
    };
    write(name + ".pem", pem(certificate), kOwnerOnly | S_IRGRP | S_IROTH);
    write(name + ".key", pem(key), kOwnerOnly);
  };
  try {
    const Holder authority = issue("tokenferry trial CA", nullptr);
    save("ca", authority);
    for (const std::string& name : names) save(name, issue(name, &authority));
  } catch (...) {
    for (const std::string& path : written) unlink(path.c_str());
    throw;
  }
}

}  // namespace tokenferry
