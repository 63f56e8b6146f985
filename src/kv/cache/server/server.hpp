#pragma once

#include <list>
#include <thread>

#include "kv/cache/server/session.hpp"

namespace tokenferry::kv {

class RemoteQueue;

struct ServerOptions {
  std::string socket;
  std::filesystem::perms mode = std::filesystem::perms(0600);  ///< Who may connect.
  std::int64_t capacity = 0;
  std::optional<std::string> disk{};
  std::optional<std::int64_t> disk_capacity{};
  std::shared_ptr<RemoteQueue> remote{};
  std::map<std::string, std::int64_t> quotas{};  ///< Bytes of the pool, by tenant's pseudonym.
  int numa_node = -1;
  /// A client that is silent for this long loses its hits and its loads.
  Seconds client_timeout{10};
  Seconds timeout = std::chrono::minutes(10);  ///< For the tiers' writes.
  KVStoreOptions::Log log{};
  std::map<std::string, std::int64_t> reserved{};  ///< As `quotas`.
};

/// Serves a cache to the processes of a host, with a thread for each connection.
class Server {
 public:
  /// Clients can connect once it has returned.
  explicit Server(ServerOptions options);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() { stop(); }

  [[nodiscard]] protocol::Report::Reply report() const { return served_.report(); }
  /// Ends all sessions, finishes the tiers' writes and frees the pool. False if a tier has lost a
  /// chunk meanwhile.
  bool close();

 private:
  struct Peer {
    std::unique_ptr<Socket> socket;
    std::shared_ptr<Session> session{};  ///< Kept here once the server stops.
    std::atomic<bool> done = false;
    std::thread thread{};
  };

  void accept_all();
  void attend(Peer& peer);
  /// Gives the peer its session, unless that is refused. Returns whether it is a new one.
  bool greet(Peer& peer, Key& token);
  void end_session(Session& session, const Key& token);
  void stop();

  ServerOptions options_;
  Listener listener_;
  std::unique_ptr<OwnCache> cache_;
  Labels labels_;
  Served served_;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;  // For `sessions_`.
  std::map<Key, std::weak_ptr<Session>> sessions_;
  std::list<Peer> peers_;  // The acceptor's, until it has ended.
  std::thread acceptor_;
};

}  // namespace tokenferry::kv
