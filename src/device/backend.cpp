#include "device/backend.hpp"

#include <thread>

namespace tokenferry::device {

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

std::shared_ptr<Backend> open_backend(Device device) {
  return device.kind == DeviceKind::cpu ? open_cpu() : open_cuda(device.index);
}

}  // namespace tokenferry::device
