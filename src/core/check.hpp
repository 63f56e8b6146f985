#pragma once

#include <sstream>
#include <string>
#include <system_error>

#include "tokenferry/errors.hpp"

namespace tokenferry {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void refuse(const char* operation, const Parts&... parts) {
  throw InvalidArgument(concat(operation, ": ", parts...));
}

/// Refuses a `value` outside [low, high].
template <class Value>
void require_range(const char* operation, const char* name, Value value,
                   std::type_identity_t<Value> low, std::type_identity_t<Value> high) {
  const bool inside = value >= low && value <= high;  // False for a NaN.
  if (!inside) refuse(operation, name, " must be from ", low, " to ", high, ", got ", value);
}

/// Reports a failed system call.
template <class... Parts>
[[noreturn]] void fail_system(int code, const Parts&... parts) {
  throw Error(concat(parts..., ": ", std::generic_category().message(code)));
}

}  // namespace tokenferry
