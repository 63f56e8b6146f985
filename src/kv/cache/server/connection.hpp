#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <set>

#include "core/environment.hpp"
#include "kv/cache/server/protocol.hpp"

namespace tokenferry::kv {

/// The leases that a client has let go, until its server has heard of it. They ride on every call,
/// so letting go never waits, and no later call finds them held.
class Releases {
 public:
  void add(LeaseId lease);
  std::vector<LeaseId> pending();
  void confirm(std::span<const LeaseId> leases);
  /// Returns when there are some, after `wake`, or after `patience`.
  void await(Seconds patience);
  void wake();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::set<LeaseId> leases_;
  bool woken_ = false;
};

/// A client's side of a session with a cache server. Any thread may call it, and each call under
/// way has a socket of its own. The server ends the session, and frees the room of its writes, once
/// this is destroyed.
///
/// Calls throw Refused or Disconnected. After the latter, all do.
class Connection {
 public:
  /// A server that has not answered a greeting or a ping for `silence` counts as gone, and
  /// `timeout` is for a call to one that answers pings. Once `stop` is set, all waits end. It may
  /// also throw AccessDenied.
  Connection(std::string path, protocol::Greeting greeting, Seconds timeout,
             std::shared_ptr<Releases> releases, const std::atomic<bool>& stop,
             Seconds silence = Seconds(environment::cache_silence()));

  [[nodiscard]] const protocol::Welcome& welcome() const { return welcome_; }
  /// The pool and the client's own memory, one after the other. It may be called once.
  std::shared_ptr<const device::SharedMemory> map_memory();

  template <class Call>
  Call::Reply call(const Call& call) {
    auto socket = borrow();
    try {
      // NOLINTNEXTLINE(misc-const-correctness): the return moves it.
      auto reply = exchange(*socket, call, timeout_);
      give_back(std::move(socket));
      return reply;
    } catch (const protocol::Refused&) {
      give_back(std::move(socket));
      throw;
    } catch (...) {  // Such as Ctrl-C. The reply may still come, so the socket has no further use.
      give_back(nullptr);
      throw;
    }
  }
  /// For one thread at a time.
  void ping() { exchange(*first_, protocol::Ping{}, silence_); }

  /// Ends all calls, and returns false if that had been done.
  bool give_up() { return !given_up_.exchange(true); }

 private:
  template <class Call>
  Call::Reply exchange(Socket& socket, const Call& call, Seconds patience) {
    require_standing();
    const auto released = releases_->pending();
    const auto idle = idle_for(patience);
    socket.send(protocol::encode_request(released, call), idle);
    const Decoder reply(socket.receive(protocol::kMostReplyBytes, idle));
    releases_->confirm(released);
    return protocol::decode_reply<typename Call::Reply>(reply);
  }

  std::unique_ptr<Socket> greet(bool further);
  std::unique_ptr<Socket> borrow();
  void give_back(std::unique_ptr<Socket> socket);
  [[nodiscard]] Socket::Idle idle_for(Seconds patience) const;
  void require_standing() const;

  std::string path_;
  protocol::Greeting greeting_;
  Seconds silence_;
  Seconds timeout_;
  std::shared_ptr<Releases> releases_;
  const std::atomic<bool>& stop_;
  std::atomic<bool> given_up_ = false;
  protocol::Welcome welcome_;
  std::vector<FileDescriptor> files_;
  std::unique_ptr<Socket> first_;
  std::mutex mutex_;  // For the rest.
  std::condition_variable returned_;
  std::vector<std::unique_ptr<Socket>> idle_;
  int borrowed_ = 0;
};

/// Asks the server at `path` what it holds. `operation` starts the message of an error.
protocol::Report::Reply ask_for_report(const char* operation, const std::string& path);
/// Has that server erase a tenant.
Erasures ask_to_drop(const char* operation, const std::string& path, const DropOrder& order);

}  // namespace tokenferry::kv
