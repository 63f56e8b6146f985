#pragma once

#include <cstdint>

#include "core/secret_memory.hpp"
#include "device/backend.hpp"

namespace tokenferry::device {

/// As `Backend::allocate_pinned`, for memory that will hold keys: core dumps leave it out.
inline Memory allocate_for_keys(Backend& backend, std::int64_t bytes) {
  if (backend.shares_host_memory()) {
    return {static_cast<std::byte*>(allocate_secret(bytes)),
            [bytes](std::byte* data) { free_secret(data, bytes); }};
  }
  // It is not wiped, since after a timeout the device may still read it until it is freed.
  Memory memory = backend.allocate_pinned(bytes);
  hide_from_dumps(memory.get(), bytes);
  return memory;
}

}  // namespace tokenferry::device
