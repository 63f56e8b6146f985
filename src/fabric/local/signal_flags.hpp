#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "fabric/local/flags.hpp"
#include "fabric/local/mailboxes.hpp"

namespace tokenferry::fabric {

/// The flags of a host's ranks, and the deadline that a device's wait for one lacks: a watchdog
/// thread ends the group when an awaited rank is gone or late, and releases the wait.
class SignalFlags {
 public:
  using End = std::function<void(const PeerLost&)>;

  /// `pages` has a zeroed FlagPage in host memory for each rank of this host, and null for others.
  SignalFlags(device::Backend& backend, std::vector<std::shared_ptr<Window>> pages, int rank,
              const Mailboxes& mailboxes, End end);
  SignalFlags(const SignalFlags&) = delete;
  SignalFlags& operator=(const SignalFlags&) = delete;
  /// The device must have passed all its waits.
  ~SignalFlags();

  void signal(int flag, std::uint32_t count, Stream stream);
  /// `rank` must have queued the signal already, so that only its loss can make this wait last.
  void await(int rank, int flag, std::uint32_t count, Stream stream);

  /// The address for kernels.
  [[nodiscard]] FlagPage* on_device(int rank) const;

  /// Releases this rank's waiting kernels, now and from now on.
  void release();
  /// Ends the group if a peer has released waits, which this rank's streams then passed too, or
  /// a kernel has given up on a peer.
  void notice_losses();

 private:
  /// What is known of one flag of one peer.
  struct Watch {
    std::atomic<std::uint32_t> awaited = 0;  // By this rank's streams.
    std::uint32_t seen = 0;
    Deadline::Clock::time_point since = Deadline::Clock::now();  // When it was last not behind.
  };

  [[nodiscard]] FlagPage& page(int rank) const;
  void inspect(int rank, int flag);
  void notice_kernels_loss();
  void watch();

  device::Backend& backend_;
  std::vector<std::shared_ptr<Window>> pages_;
  int rank_;
  const Mailboxes& mailboxes_;
  End end_;
  std::vector<std::array<Watch, kFlags>> watches_;
  std::mutex mutex_;
  std::condition_variable stop_;
  bool stopping_ = false;
  std::atomic<bool> told_ = false;
  std::thread watchdog_;  // Last, so that it starts once the rest exists.
};

}  // namespace tokenferry::fabric
