#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <string>

namespace tokenferry::testing {

/// Expects `call` to throw a `Thrown` whose message holds `words`, and returns it.
template <class Thrown, class Call>
std::optional<Thrown> expect_error(const std::string& words, const Call& call) {
  try {
    call();
  } catch (const Thrown& error) {
    EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
    return error;
  }
  ADD_FAILURE() << "nothing was thrown; expected: " << words;
  return std::nullopt;
}

}  // namespace tokenferry::testing
