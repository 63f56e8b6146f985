#pragma once

#include <cstdint>
#include <string>

// Every environment variable that the engine reads. Each is read when a group or store is made.
namespace tokenferry::environment {

/// TOKENFERRY_THREADS: CPU threads for one transfer. By default this rank's share of the cores, up
/// to 16, which is enough to fill a socket's memory channels.
int threads(int ranks_on_host = 1);

/// TOKENFERRY_PEER_ACCESS=0 sends GPU rows through host memory even where peers could be mapped.
bool peer_access();

/// TOKENFERRY_COPY_BYTES: from this many bytes of rows on, a GPU's copy engines move them.
int copy_bytes();

enum class Transport : std::uint8_t { automatic, ucx, collective };

/// TOKENFERRY_TRANSPORT: what carries rows between hosts.
Transport transport();

/// A variable of another library, such as GLOO_SOCKET_IFNAME. Empty if it is not set.
std::string text(const char* name);

/// TOKENFERRY_TEST_CACHE_SILENCE, only for tests on a busy machine: the seconds after which a
/// silent cache server counts as gone.
int cache_silence();

}  // namespace tokenferry::environment
