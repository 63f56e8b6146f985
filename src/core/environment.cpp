#include "core/environment.hpp"

#include <sched.h>

#include <algorithm>
#include <charconv>
#include <climits>
#include <cstdlib>
#include <optional>
#include <string_view>
#include <thread>

#include "core/check.hpp"

namespace tokenferry::environment {
namespace {

std::optional<int> integer(const char* name, int low, int high) {
  const char* set = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets one.
  if (set == nullptr || *set == '\0') return std::nullopt;
  const std::string_view text(set);
  int value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || value < low || value > high) {
    refuse(name, "must be a whole number from ", low, " to ", high, ", got '", text, "'");
  }
  return value;
}

}  // namespace

int threads(int ranks_on_host) {
  if (const auto chosen = integer("TOKENFERRY_THREADS", 1, 1024)) return *chosen;
  int cores = static_cast<int>(std::thread::hardware_concurrency()) / ranks_on_host;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    cores = std::min(cores, CPU_COUNT(&allowed));
  }
  return std::clamp(cores, 1, 16);
}

bool peer_access() { return integer("TOKENFERRY_PEER_ACCESS", 0, 1).value_or(1) == 1; }

// A copy costs some microseconds to queue and to signal, a tenth of what PCIe needs for this much.
int copy_bytes() { return integer("TOKENFERRY_COPY_BYTES", 0, INT_MAX).value_or(4 << 20); }

Transport transport() {
  const std::string name = text("TOKENFERRY_TRANSPORT");
  if (name.empty() || name == "auto") return Transport::automatic;
  if (name == "ucx") return Transport::ucx;
  if (name == "collective") return Transport::collective;
  refuse("TOKENFERRY_TRANSPORT", "must be 'auto', 'ucx' or 'collective', got '", name, "'");
}

std::string text(const char* name) {
  const char* set = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets one.
  return set != nullptr ? set : "";
}

int cache_silence() { return integer("TOKENFERRY_TEST_CACHE_SILENCE", 1, 3600).value_or(2); }

}  // namespace tokenferry::environment
