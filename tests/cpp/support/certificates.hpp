#pragma once

#include <openssl/pem.h>
#include <unistd.h>

#include <filesystem>
#include <memory>
#include <string>

#include "core/check.hpp"
#include "tokenferry/credentials.hpp"

namespace tokenferry::testing {

/// Credentials whose files last as long as the process. "member" passes; "unlisted", "expired" and
/// "foreign" have the fault that they are named for.
class Certificates {
 public:
  static Credentials of(const std::string& name) {
    static const Certificates made;
    const std::string stem = made.folder_ / (name == "foreign" ? "other/member" : name);
    return {stem + ".pem", stem + ".key", made.folder_ / "ca.pem", {"member", "expired"}};
  }

  ~Certificates() {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

 private:
  Certificates() {
    generate_certificates(folder_, {"member", "unlisted", "expired"});
    generate_certificates(folder_ / "other", {"member"});
    const auto file = [&](const char* name, const char* mode) {
      return std::shared_ptr<BIO>(BIO_new_file((folder_ / name).c_str(), mode), BIO_free);
    };
    const std::shared_ptr<EVP_PKEY> key(
        PEM_read_bio_PrivateKey(file("ca.key", "r").get(), nullptr, nullptr, nullptr),
        EVP_PKEY_free);
    const std::shared_ptr<X509> old(
        PEM_read_bio_X509(file("expired.pem", "r").get(), nullptr, nullptr, nullptr), X509_free);
    X509_gmtime_adj(X509_getm_notAfter(old.get()), -60);
    X509_sign(old.get(), key.get(), EVP_sha256());
    PEM_write_bio_X509(file("expired.pem", "w").get(), old.get());
  }

  std::filesystem::path folder_ =
      std::filesystem::temp_directory_path() / concat("tokenferry-certificates-", getpid());
};

}  // namespace tokenferry::testing
