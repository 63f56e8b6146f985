#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "fabric/window.hpp"
#include "tokenferry/collective.hpp"

namespace tokenferry::fabric {

/// Names and values that all ranks must share. Neither holds a space.
using Settings = std::vector<std::pair<std::string, std::string>>;

struct Meeting {
  std::vector<std::shared_ptr<Window>> boxes;  ///< A control window of each rank.
  Window::Kind data_kind;                      ///< The fastest kind that every rank can read.
};

/// Checks that the ranks agree and share a host, and maps their boxes. Whatever fails on one rank
/// throws on all.
Meeting handshake(const char* operation, Collective& collective, device::Backend& backend,
                  const Settings& settings, std::int64_t box_bytes, Seconds timeout);

}  // namespace tokenferry::fabric
