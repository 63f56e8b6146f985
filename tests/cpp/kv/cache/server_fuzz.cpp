// A libFuzzer target for a cache server's requests and replies: see `make fuzz`.
#include "support/cache_requests.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  tokenferry::testing::CacheRequests(std::as_bytes(std::span(data, size))).run();
  return 0;
}
