#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "device/backend.hpp"

namespace tokenferry::ep {

/// Orders each call's device work after the last call's, whichever stream that used and however it
/// ended, since calls share windows and tables. A graph can be ordered only within itself.
class StreamOrder {
 public:
  explicit StreamOrder(device::Backend& backend) : backend_(backend) {}

  class Scope {
   public:
    Scope(StreamOrder& order, Stream stream) : order_(order), stream_(stream) {
      order.enter(stream);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      try {
        order_.backend_.record(order_.capture_ == 0 ? order_.idle_ : order_.captured_, stream_);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a lost device fails the next wait.
      }
    }

   private:
    StreamOrder& order_;
    Stream stream_;
  };

  /// Within a scope, after its kernels: holds `memory` until the device has passed them.
  void keep(std::shared_ptr<const void> memory, Stream stream) {
    if (capture_ != 0 || !backend_.queues()) return;
    young_.push_back(std::move(memory));
    if (!backend_.passed(aged_)) return;
    old_ = std::exchange(young_, {});
    backend_.record(aged_, stream);
  }

  /// Waits for all scopes outside graphs.
  void finish(Seconds timeout) { backend_.finish(idle_, timeout); }

 private:
  void enter(Stream stream) {
    capture_ = backend_.capture(stream);
    if (capture_ == 0) {
      backend_.wait(stream, idle_);
    } else if (std::exchange(last_graph_, capture_) == capture_) {
      backend_.wait(stream, captured_);
    }
  }

  device::Backend& backend_;
  device::Event idle_ = backend_.make_event();
  device::Event captured_ = backend_.make_event();
  device::Event aged_ = backend_.make_event();  // Follows the kernels of `old_`.
  std::uint64_t capture_ = 0;                   // Of the current scope.
  std::uint64_t last_graph_ = 0;
  std::vector<std::shared_ptr<const void>> young_;
  std::vector<std::shared_ptr<const void>> old_;
};

}  // namespace tokenferry::ep
