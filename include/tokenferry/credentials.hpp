#pragma once

#include <string>
#include <vector>

#include "tokenferry/errors.hpp"

namespace tokenferry {

/// What a rank proves itself with, and whom it accepts. The files are PEM.
struct Credentials {
  std::string certificate;  ///< This rank's, followed by any intermediate ones.
  std::string key;          ///< Its private key, without a passphrase.
  std::string ca;           ///< The only authorities that are trusted.
  /// A peer's certificate must have one of these DNS names. Wildcards match nothing.
  std::vector<std::string> allowed_names;
};

/// For a trial: writes a new authority (`ca.pem`, `ca.key`), and `NAME.pem` and `NAME.key` for each
/// name, valid for 90 days. It makes the folder if need be, and overwrites nothing.
void generate_certificates(const std::string& folder, const std::vector<std::string>& names);

}  // namespace tokenferry
