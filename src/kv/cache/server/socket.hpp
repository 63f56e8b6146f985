#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "core/deadline.hpp"
#include "core/file_descriptor.hpp"
#include "core/file_lock.hpp"

namespace tokenferry::kv {

using Message = std::vector<std::byte>;

/// The other end is absent, silent or gone, or has broken the protocol.
class Disconnected : public Error {
 public:
  using Error::Error;
};

/// One end of a Unix socket, over which two processes take turns to send a message. A forked child
/// does not keep it open.
class Socket {
 public:
  /// Is called after each period in which nothing moved, and may throw to end the wait. A stopped
  /// process counts no periods, so it does not blame its peer when it wakes.
  using Idle = std::function<void()>;

  /// As `ProcessDescriptor`.
  explicit Socket(const std::function<int()>& open) : file_(open) {}
  /// Throws AccessDenied if the socket's permissions forbid it.
  static std::unique_ptr<Socket> connect(const std::string& path, Seconds period, const Idle& idle);

  void set_period(Seconds period) const;
  void send(std::span<const std::byte> message, const Idle& idle,
            std::span<const int> files = {}) const;
  /// Valid until the next call. Without `files`, any that came with the message are closed.
  std::span<const std::byte> receive(std::size_t most_bytes, const Idle& idle,
                                     std::vector<FileDescriptor>* files = nullptr);
  /// Says no more, and ignores all that comes until the other end is closed.
  void drain(const Idle& idle);
  /// From any thread: the calls above throw from now on.
  void shut_down() const;

 private:
  friend class Listener;
  std::size_t receive_some(std::span<std::byte> into, const Idle& idle,
                           std::vector<FileDescriptor>* files) const;

  ProcessDescriptor file_;
  Message buffer_;
};

inline constexpr std::size_t kMostSocketPathBytes = 107;
/// Refuses a path that no socket can have.
void check_socket_path(const char* operation, const std::string& path);

/// The server's claim to a path, and later its socket there.
class Listener {
 public:
  /// Removes a socket that a dead server has left. Throws if a live one has the path.
  explicit Listener(std::string path);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener() { close(); }

  /// The socket appears at the path only once it has its permissions and takes clients.
  void listen(std::filesystem::perms mode);
  /// Null if no client came within `patience`.
  [[nodiscard]] std::unique_ptr<Socket> accept(Seconds patience) const;
  /// Removes the socket, and keeps the claim.
  void close();

 private:
  std::string path_;
  FileLock lock_;
  std::unique_ptr<Socket> socket_;
};

}  // namespace tokenferry::kv
