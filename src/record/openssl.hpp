#pragma once

#include <openssl/err.h>

#include "core/check.hpp"

namespace tokenferry::record {

/// The first cause of this thread's failure. It clears the others.
inline std::string openssl_reason() {
  const auto code = ERR_get_error();
  ERR_clear_error();
  if (ERR_SYSTEM_ERROR(code)) return std::generic_category().message(ERR_GET_REASON(code));
  const char* reason = ERR_reason_error_string(code);
  return reason != nullptr ? reason : "no reason given";
}

inline void check_openssl(bool succeeded, const char* what) {
  if (!succeeded) throw Error(concat("OpenSSL failed at ", what, ": ", openssl_reason()));
}

inline const unsigned char* letters(const void* bytes) {
  return static_cast<const unsigned char*>(bytes);
}
inline unsigned char* letters(void* bytes) { return static_cast<unsigned char*>(bytes); }

}  // namespace tokenferry::record
