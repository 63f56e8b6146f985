#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "fabric/handshake.hpp"
#include "fabric/health.hpp"
#include "fabric/local/mailboxes.hpp"
#include "fabric/local/signal_flags.hpp"

namespace tokenferry::fabric {

using Windows = std::vector<std::shared_ptr<Window>>;

/// This rank's membership of a group: who shares its host, how it reaches them, and how it leaves.
class Fabric {
 public:
  /// `message_bytes` is the most that `gather` carries.
  Fabric(const Bootstrap& bootstrap, int rank, std::shared_ptr<device::Backend> backend,
         std::int64_t message_bytes, WaitPolicy wait_policy);
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  /// The device must have left all windows, and no peer's may still be held.
  ~Fabric();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const plan::Hosts& hosts() const { return hosts_; }
  [[nodiscard]] bool has_neighbours() const { return hosts_.neighbours(rank_) > 0; }
  [[nodiscard]] Window::Kind kind() const { return kind_; }
  [[nodiscard]] device::Backend& backend() const { return *backend_; }
  [[nodiscard]] const WaitPolicy& wait_policy() const { return mailboxes_.wait_policy(); }
  /// How long the host waits for the device, which may first have to give up on a peer.
  [[nodiscard]] Seconds device_timeout() const { return (2 * wait_policy().timeout) + Seconds(1); }

  // These are collective over the ranks of this host.
  /// Copies each one's message into `all`, at its rank. Empty is a barrier. `on_delay` is called
  /// now and then once the wait has lasted a few milliseconds.
  void gather(const char* operation, std::span<const std::byte> mine, std::span<std::byte> all,
              const std::function<void()>& on_delay = {}) {
    mailboxes_.exchange(operation, mine, all, on_delay);
  }
  /// Makes a window, and maps the others'. The result is by rank.
  Windows share(const char* operation, Window::Kind kind, std::int64_t bytes);
  void share_flags(const char* operation);

  /// Holds the host until `done` is true of every other rank of this host, or one of them is lost.
  void await(const char* operation, const std::function<bool(int)>& done);

  /// Null until they are shared.
  [[nodiscard]] SignalFlags* flags() const { return flags_.get(); }
  std::shared_ptr<Window> map(const char* operation, int rank, const Window::Handle& handle);
  /// Keeps a window of this rank until no peer maps it.
  void retire(std::shared_ptr<Window> window) { retired_.push_back(std::move(window)); }

  /// Ends the group and tells the ranks of this host. Any thread may call it.
  void end(const PeerLost& why);
  /// The same, for the exception that is being handled.
  void end_on_failure(const char* operation);
  [[nodiscard]] bool ended() const { return health_.ended(); }
  /// Throws if the group has ended.
  void check(const char* operation);
  /// Why the group has ended, in the words of `check("close")`. Empty if it has not.
  std::string cause_of_end();

 private:
  void leave(const PeerLost& why);

  std::shared_ptr<device::Backend> backend_;
  plan::Hosts hosts_;
  int rank_;
  Window::Kind kind_;
  Health health_;
  Mailboxes mailboxes_;
  bool apart_;  // Whether any peer that maps this rank's windows is another process.
  Windows retired_;
  std::unique_ptr<SignalFlags> flags_;
};

}  // namespace tokenferry::fabric
