#include "kv/cache/server/socket.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <random>
#include <thread>

namespace tokenferry::kv {
namespace {

constexpr const char* kServe = "cache serve";
constexpr std::size_t kMostFiles = 2;
constexpr std::size_t kUsualBytes = 16 << 10;

using Length = std::uint32_t;

struct alignas(cmsghdr) FileSpace {
  std::array<char, CMSG_SPACE(kMostFiles * sizeof(int))> bytes{};
};

int open_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

/// Calls `connect` or `bind`.
template <class Call>
int with_address(Call call, int file, const std::string& path) {
  sockaddr_un address{AF_UNIX, {}};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  return call(file, reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

/// After a call that failed: returns if it is worth another try.
void bear_failure(const Socket::Idle& idle) {
  if (errno == EINTR) return;
  if (errno != EAGAIN) throw Disconnected(std::generic_category().message(errno));
  idle();
}

std::string checked_for_serving(const std::string& path) {
  check_socket_path(kServe, path);
  return path;
}

}  // namespace

void check_socket_path(const char* operation, const std::string& path) {
  if (!path.empty() && path.size() <= kMostSocketPathBytes &&
      path.find('\0') == std::string::npos) {
    return;
  }
  refuse(operation, "the path of the cache's socket must have 1 to ", kMostSocketPathBytes,
         " bytes, got '", path, "'");
}

std::unique_ptr<Socket> Socket::connect(const std::string& path, Seconds period, const Idle& idle) {
  auto socket = std::make_unique<Socket>(open_socket);
  if (!socket->file_.valid()) throw Disconnected(std::generic_category().message(errno));
  socket->set_period(period);
  while (with_address(::connect, socket->file_.get(), path) != 0) {
    if (errno == EACCES || errno == EPERM)
      throw AccessDenied("the permissions of the socket or its folder do not admit this user");
    bear_failure(idle);
  }
  return socket;
}

void Socket::set_period(Seconds period) const {
  const auto microseconds = std::chrono::ceil<std::chrono::microseconds>(period).count();
  const timeval time{microseconds / 1'000'000, microseconds % 1'000'000};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO})
    setsockopt(file_.get(), SOL_SOCKET, option, &time, sizeof time);
}

void Socket::send(std::span<const std::byte> message, const Idle& idle,
                  std::span<const int> files) const {
  const auto length = static_cast<Length>(message.size());
  std::array<std::span<const std::byte>, 2> left{std::as_bytes(std::span(&length, 1)), message};
  while (!left[0].empty() || !left[1].empty()) {
    std::array<iovec, 2> parts{};
    std::ranges::transform(left, parts.begin(), [](auto part) {
      return iovec{const_cast<std::byte*>(part.data()), part.size()};
    });
    msghdr header{};
    header.msg_iov = parts.data();
    header.msg_iovlen = parts.size();
    FileSpace space;
    if (!files.empty()) {
      header.msg_control = space.bytes.data();
      header.msg_controllen = CMSG_SPACE(files.size_bytes());
      cmsghdr* control = CMSG_FIRSTHDR(&header);
      control->cmsg_len = CMSG_LEN(files.size_bytes());
      control->cmsg_level = SOL_SOCKET;
      control->cmsg_type = SCM_RIGHTS;
      std::memcpy(CMSG_DATA(control), files.data(), files.size_bytes());
    }
    auto sent = sendmsg(file_.get(), &header, MSG_NOSIGNAL);
    if (sent < 0) {
      bear_failure(idle);
      continue;
    }
    files = {};
    for (auto& part : left) {
      const auto bytes = std::min(sent, std::ssize(part));
      part = part.subspan(bytes);
      sent -= bytes;
    }
  }
}

std::size_t Socket::receive_some(std::span<std::byte> into, const Idle& idle,
                                 std::vector<FileDescriptor>* files) const {
  for (;; bear_failure(idle)) {
    iovec part{into.data(), into.size()};
    FileSpace space;
    msghdr header{};
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    if (files != nullptr) {
      header.msg_control = space.bytes.data();
      header.msg_controllen = space.bytes.size();
    }
    const auto bytes = recvmsg(file_.get(), &header, MSG_CMSG_CLOEXEC);
    if (bytes < 0) continue;
    if (bytes == 0) throw Disconnected("the connection was closed");
    const cmsghdr* control = files == nullptr ? nullptr : CMSG_FIRSTHDR(&header);
    if (control == nullptr || control->cmsg_type != SCM_RIGHTS) return bytes;
    std::vector<int> numbers((control->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    std::memcpy(numbers.data(), CMSG_DATA(control), numbers.size() * sizeof(int));
    for (const int number : numbers) files->emplace_back(number);
    return bytes;
  }
}

std::span<const std::byte> Socket::receive(std::size_t most_bytes, const Idle& idle,
                                           std::vector<FileDescriptor>* files) {
  if (buffer_.size() != kUsualBytes) buffer_ = Message(kUsualBytes);
  std::size_t filled = 0;
  while (filled < sizeof(Length))
    filled += receive_some(std::span(buffer_).subspan(filled), idle, files);
  Length length = 0;
  std::memcpy(&length, buffer_.data(), sizeof length);
  if (length > most_bytes)
    throw Disconnected(concat("a message may have ", most_bytes, " bytes, got ", length));
  const std::size_t end = sizeof length + length;
  while (filled < end) {
    // The buffer grows with what has arrived, and not with what is announced.
    if (filled == buffer_.size()) buffer_.resize(std::min(end, 4 * filled));
    filled += receive_some(std::span(buffer_).subspan(filled), idle, files);
  }
  if (filled > end) throw Disconnected("a message came out of turn");
  return std::span(buffer_).subspan(sizeof length, length);
}

void Socket::drain(const Idle& idle) {
  shutdown(file_.get(), SHUT_WR);
  buffer_ = Message(kUsualBytes);
  try {
    while (true) receive_some(buffer_, idle, nullptr);
  } catch (const Disconnected&) {
    return;
  }
}

void Socket::shut_down() const { shutdown(file_.get(), SHUT_RDWR); }

Listener::Listener(std::string path)
    : path_(std::move(path)), lock_(checked_for_serving(path_) + ".lock", kServe) {
  if (!lock_.held()) throw Error(concat(kServe, ": another server is running on ", path_));
  struct stat status{};
  if (lstat(path_.c_str(), &status) != 0) return;
  if (!S_ISSOCK(status.st_mode))
    refuse(kServe, "the socket's path must be free, but ", path_, " exists and is no socket");
  // Someone may have removed the lock's file.
  const FileDescriptor probe(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (with_address(::connect, probe.get(), path_) == 0 || errno == EAGAIN || errno == EPROTOTYPE)
    throw Error(concat(kServe, ": another server is running on ", path_));
  if (errno != ECONNREFUSED || unlink(path_.c_str()) != 0)
    fail_system(errno, kServe, ": cannot replace ", path_);
}

void Listener::listen(std::filesystem::perms mode) {
  auto socket = std::make_unique<Socket>(
      [] { return ::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0); });
  const int file = socket->file_.get();
  if (file < 0) fail_system(errno, kServe, ": cannot make the socket ", path_);
  const auto parent = std::filesystem::absolute(path_).parent_path();
  const FileDescriptor folder(open(parent.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
  // Through the descriptor, the address is short enough in any folder.
  const auto draft = concat("/proc/self/fd/", folder.get(), "/.socket-", std::random_device()());
  if (!folder.valid() || with_address(bind, file, draft) != 0)
    fail_system(errno, kServe, ": cannot make the socket ", path_);
  if (chmod(draft.c_str(), static_cast<mode_t>(mode)) != 0 || ::listen(file, SOMAXCONN) != 0 ||
      rename(draft.c_str(), path_.c_str()) != 0) {
    const int cause = errno;
    unlink(draft.c_str());
    fail_system(cause, kServe, ": cannot listen on ", path_);
  }
  socket_ = std::move(socket);
}

std::unique_ptr<Socket> Listener::accept(Seconds patience) const {
  pollfd waiting{socket_->file_.get(), POLLIN, 0};
  if (poll(&waiting, 1, static_cast<int>(patience.count() * 1e3)) <= 0) return nullptr;
  auto socket =
      std::make_unique<Socket>([&] { return accept4(waiting.fd, nullptr, nullptr, SOCK_CLOEXEC); });
  if (socket->file_.valid()) return socket;
  std::this_thread::sleep_for(patience);  // Out of descriptors, and the client is still waiting.
  return nullptr;
}

void Listener::close() {
  if (socket_) unlink(path_.c_str());
  socket_.reset();
}

}  // namespace tokenferry::kv
