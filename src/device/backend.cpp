#include "device/backend.hpp"

#include <mutex>
#include <thread>
#include <utility>

#include "device/cpu/backend.hpp"

namespace tokenferry::device {
namespace {

std::mutex release_mutex;
std::function<void()> release_cache;

}  // namespace

void on_out_of_memory(std::function<void()> release) {
  const std::scoped_lock lock(release_mutex);
  release_cache = std::move(release);
}

void release_cached_memory() {
  std::unique_lock lock(release_mutex);
  const auto release = release_cache;
  lock.unlock();
  if (release) release();
}

void Backend::finish(const Event& event, Seconds timeout) {
  using namespace std::chrono_literals;
  const Deadline deadline(timeout);
  // Polling, because the driver's own waits have no deadline. Sleeping adds its length to a wait,
  // so it starts only once that is a small part.
  while (!passed(event)) {
    if (deadline.passed()) {
      throw Error(
          concat(to_string(device()), " did not finish its work in ", timeout.count(), " s"));
    }
    if (deadline.waited() < 5ms) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(50us);
    }
  }
}

void Backend::finish(Stream stream, Seconds timeout) {
  const Event event = make_event();
  record(event, stream);
  finish(event, timeout);
}

std::shared_ptr<Backend> open_cpu() { return std::make_shared<CpuBackend>(); }

std::shared_ptr<Backend> open_backend(Device device) {
  return device.kind == DeviceKind::cpu ? open_cpu() : open_cuda(device.index);
}

}  // namespace tokenferry::device
