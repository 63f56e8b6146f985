#include "fabric/local/window.hpp"

#include <unistd.h>

#include <map>
#include <mutex>
#include <utility>

#include "core/check.hpp"
#include "core/fork_guard.hpp"
#include "core/host_device.hpp"

namespace tokenferry::fabric {
namespace {

// CUDA shares whole 2 MiB blocks, so a smaller window would expose its neighbours.
constexpr std::int64_t kIpcBlock = std::int64_t{2} << 20;
constexpr std::int64_t kPage = 4096;

/// This process's windows. Ranks that are threads share them directly: CUDA refuses to open a
/// handle in the process that made it.
class Registry {
 public:
  std::uint64_t add(const std::shared_ptr<Window>& window) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(windows_, [](const auto& entry) { return entry.second.expired(); });
    windows_.emplace(++last_, window);
    return last_;
  }

  std::shared_ptr<Window> find(std::uint64_t serial) {
    const std::scoped_lock lock(mutex_);
    const auto entry = windows_.find(serial);
    auto window = entry == windows_.end() ? nullptr : entry->second.lock();
    if (!window) throw Error("its window is gone");
    return window;
  }

 private:
  std::mutex mutex_;
  std::map<std::uint64_t, std::weak_ptr<Window>> windows_;
  std::uint64_t last_ = 0;
};

Registry& registry() {
  static Registry instance;
  return instance;
}

}  // namespace

std::shared_ptr<Window> Window::create(device::Backend& backend, Kind kind, std::int64_t bytes) {
  auto window = std::make_shared<Window>();
  Handle& handle = window->handle_;
  handle = {.process = getpid(), .kind = kind, .device = backend.device()};
  window->bytes_ = round_up(bytes, kind == Kind::device ? kIpcBlock : kPage);
  if (kind == Kind::local || kind == Kind::device) {
    window->memory_ = backend.allocate(window->bytes_);
    if (kind == Kind::device) handle.ipc = backend.peer_memory()->share(window->memory_);
  } else {
    device::SharedMemory shared(window->bytes_, backend.numa_node());
    handle.shared = shared.handle();
    window->reach_shared(backend, std::move(shared));
  }
  const ForkGuard guard;
  handle.serial = registry().add(window);
  return window;
}

std::shared_ptr<Window> Window::open(device::Backend& backend, const Handle& handle) {
  if (handle.process == getpid()) {
    if (handle.kind == Kind::device && handle.device != backend.device()) {
      backend.peer_memory()->reach(handle.device);
    }
    const ForkGuard guard;
    return registry().find(handle.serial);
  }
  auto window = std::make_shared<Window>();
  window->handle_ = handle;
  if (handle.kind == Kind::device) {
    window->memory_ = backend.peer_memory()->open(handle.ipc);
  } else {
    window->reach_shared(backend, device::SharedMemory(handle.shared));
  }
  return window;
}

void Window::reach_shared(device::Backend& backend, device::SharedMemory shared) {
  const auto& kept = shared_.emplace(std::move(shared));
  memory_ = handle_.kind == Kind::host ? backend.pin(kept.data(), kept.handle().bytes)
                                       : device::Memory(device::Memory(), kept.data());
}

}  // namespace tokenferry::fabric
