#include "core/fork_guard.hpp"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace tokenferry {
namespace {

TEST(ForkGuard, ForkWaitsForNestedGuardsAndBothProcessesCanTakeOneAfterwards) {
  std::atomic<bool> held = false;
  std::atomic<bool> finished = false;
  std::atomic<bool> forked = false;
  const std::jthread holder([&] {
    {
      const ForkGuard outer;
      held = true;
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      const ForkGuard inner;
      finished = true;
    }
    forked.wait(false);  // ThreadSanitizer would report a thread that ended unjoined in the child.
  });
  while (!held) std::this_thread::yield();

  const pid_t child = fork();
  const ForkGuard afterwards;
  if (child == 0) _exit(finished ? 0 : 1);
  forked = true;
  forked.notify_one();
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

}  // namespace
}  // namespace tokenferry
