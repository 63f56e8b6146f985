#pragma once

#include <atomic>
#include <thread>

#include "core/check.hpp"
#include "core/worker.hpp"
#include "device/backend.hpp"
#include "kv/cache/cache.hpp"

namespace tokenferry::kv {

/// The writes of saves that have timed out while the device may still copy into their room. Each
/// stays open until the device is done, so that the cache gives nobody else that room.
class LateWrites {
 public:
  LateWrites() = default;
  LateWrites(const LateWrites&) = delete;
  LateWrites& operator=(const LateWrites&) = delete;
  ~LateWrites() { stopping_ = true; }

  void keep(LeaseHandle write, std::shared_ptr<device::Backend> backend, device::Event end) {
    if (ended(*backend, end)) return;
    waiter_.submit(
        [this, write = std::move(write), backend = std::move(backend), end = std::move(end)] {
          while (!stopping_ && !ended(*backend, end))
            std::this_thread::sleep_for(std::chrono::milliseconds(5));
        });
  }

  /// Waits until none is left.
  void finish(const char* operation, Seconds timeout) {
    if (waiter_.done(waiter_.newest(), timeout)) return;
    throw Error(concat(operation, ": the device did not finish a save in ", timeout.count(), " s"));
  }

 private:
  static bool ended(device::Backend& backend, const device::Event& end) {
    try {
      return backend.passed(end);
    } catch (const Error&) {  // A device that has failed runs nothing more.
      return true;
    }
  }

  std::atomic<bool> stopping_ = false;
  Worker waiter_;  // Last, so that it ends first.
};

}  // namespace tokenferry::kv
