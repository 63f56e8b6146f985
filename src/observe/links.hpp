#pragma once

#include <cstdint>
#include <string_view>

#include "observe/events.hpp"

namespace tokenferry::observe {

/// Calls `use(link, bytes, time)` for each link that an exchange has used.
template <class Use>
void for_each_link(const ExpertCall& call, const Use& use) {
  if (call.network_bytes > 0) use("network", call.network_bytes, call.network);
  if (const auto bytes = call.local_bytes(); bytes > 0) use("peer", bytes, call.local());
}

/// A transfer counts for the slowest link that it has used.
template <class Use>
void for_each_link(const Transfer& transfer, const Use& use) {
  if (transfer.error != nullptr || transfer.stored_bytes == 0) return;
  const Seconds time = transfer.ended - transfer.moving();
  if (transfer.remote_bytes > 0) {
    use("remote", transfer.remote_bytes, time);
  } else if (transfer.disk_bytes > 0) {
    use("disk", transfer.disk_bytes, time);
  } else {
    const bool saves = transfer.name == std::string_view("save");
    use(saves ? "to_host" : "from_host", transfer.stored_bytes, time);
  }
}

}  // namespace tokenferry::observe
