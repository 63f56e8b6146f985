#pragma once

#include <openssl/err.h>

#include "core/check.hpp"

namespace tokenferry::record {

inline void check_openssl(bool succeeded, const char* what) {
  if (succeeded) return;
  const char* reason = ERR_reason_error_string(ERR_get_error());
  throw Error(
      concat("OpenSSL failed at ", what, ": ", reason != nullptr ? reason : "no reason given"));
}

inline const unsigned char* letters(const void* bytes) {
  return static_cast<const unsigned char*>(bytes);
}
inline unsigned char* letters(void* bytes) { return static_cast<unsigned char*>(bytes); }

}  // namespace tokenferry::record
