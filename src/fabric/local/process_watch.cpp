#include "fabric/local/process_watch.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <fstream>
#include <string_view>

#include "core/check.hpp"

namespace tokenferry::fabric {

std::string process_space() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat ids{};
  stat("/proc/self/ns/pid", &ids);
  struct stat network{};
  stat("/proc/thread-self/ns/net", &network);
  return concat(boot, "/", ids.st_ino, "/", network.st_ino);
}

ProcessWatch::ProcessWatch(int process)
    : status_(open(concat("/proc/", process, "/stat").c_str(), O_RDONLY | O_CLOEXEC)) {
  if (!status_.valid()) fail_system(errno, "cannot watch process ", process);
}

bool ProcessWatch::ended() const {
  std::array<char, 256> buffer{};
  const auto length = pread(status_.get(), buffer.data(), buffer.size(), 0);
  if (length <= 0) return true;
  // "id (name) state ...". A zombie has ended, though its parent has not yet noticed.
  const std::string_view text(buffer.data(), length);
  const auto state = text.substr(text.rfind(')') + 1, 2);
  return state == " Z" || state == " X";
}

}  // namespace tokenferry::fabric
