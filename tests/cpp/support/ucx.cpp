#include "support/ucx.hpp"

#include <cstdlib>

#include "fabric/network/ucx/library.hpp"
#include "tokenferry/errors.hpp"

namespace tokenferry::testing {

// NOLINTBEGIN(concurrency-mt-unsafe): no rank runs yet, or any more.
OverUcx::OverUcx() {
  setenv("TOKENFERRY_TRANSPORT", "ucx", 1);
  setenv("GLOO_SOCKET_IFNAME", "lo", 1);
#ifdef __SANITIZE_THREAD__
  problem = "ThreadSanitizer cannot see the locks of UCX, which was not built with it";
#else
  try {
    fabric::ucx::load(TF_UCX_LIBRARY);
  } catch (const Error& error) {
    problem = error.what();
  }
#endif
}

OverUcx::~OverUcx() {
  unsetenv("TOKENFERRY_TRANSPORT");
  unsetenv("GLOO_SOCKET_IFNAME");
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace tokenferry::testing
