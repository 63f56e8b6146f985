#include "kv/cache/server/server.hpp"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "kv/cache/tiers/disk.hpp"
#include "kv/cache/tiers/remote.hpp"

namespace tokenferry::kv {
namespace {

constexpr std::size_t kMostConnections = 4096;
constexpr int kMostOfOneClient = 64;  // Connections.
constexpr Seconds kTick{0.1};
constexpr Seconds kGreetingTimeout{10};
/// The kernel may close a dead process's socket before its device has stopped copying.
constexpr Seconds kDeviceGrace{0.25};
constexpr std::int64_t kLargestPage = 64 << 10;  // A client maps its own memory behind the pool.

ServerOptions checked(ServerOptions options) {
  const char* operation = "cache serve";
  require_range(operation, "the capacity", options.capacity, 1, std::int64_t{1} << 60);
  options.capacity = round_up(options.capacity, kLargestPage);
  require_range(operation, "the client timeout in seconds", options.client_timeout.count(), 1, 1e9);
  if (options.disk_capacity && !options.disk) refuse(operation, "a disk capacity needs a disk");
  if (options.disk && options.disk->empty())
    refuse(operation, "the disk must name a folder, got an empty path");
  auto shares = options.reserved;
  for (const auto& [tenant, bytes] : options.quotas) shares[tenant] = bytes;
  for (const auto& [tenant, bytes] : shares) {
    if (!protocol::is_pseudonym(tenant)) {
      refuse(operation, "a quota's tenant must be a pseudonym, as `tokenferry audit pseudonym` ",
             "prints it, got '", tenant, "'");
    }
    require_range(operation, "a quota", bytes, 0, std::int64_t{1} << 60);
  }
  if (!options.log) {
    options.log = [](const std::string& line) {
      std::fputs(concat("tokenferry: ", line, "\n").c_str(), stderr);
    };
  }
  return options;
}

CacheOptions cache_of(const ServerOptions& options) {
  CacheOptions cache{options.capacity, 0, options.numa_node, options.timeout, options.quotas};
  cache.reserved = options.reserved;
  check_reserved("cache serve", cache);
  // By then a silent client has lost its loads.
  cache.drop_patience = options.client_timeout + Seconds(1);
  if (options.disk) {
    const DiskOptions disk{*options.disk, Catalog::kServer, options.disk_capacity, 1, kDiskBlock};
    cache.tiers.emplace_back(std::bind_front(open_disk, disk, options.log));
  }
  if (options.remote)
    cache.tiers.emplace_back(std::bind_front(open_remote, options.remote, options.log));
  return cache;
}

std::optional<std::filesystem::path> labels_file(const ServerOptions& options) {
  if (!options.disk) return std::nullopt;
  return std::filesystem::absolute(*options.disk) / "tokenferry-labels";
}

/// The disk also needs room for its index, and for the table before a chunk's records.
std::int64_t largest_on_disk(const ServerOptions& options) {
  return options.disk_capacity.value_or(protocol::kMostChunkBytes) / 8 * 7;
}

}  // namespace

Server::Server(ServerOptions options)
    : options_(checked(std::move(options))),
      listener_(options_.socket),
      cache_(open_cache(cache_of(options_))),
      labels_(
          labels_file(options_), [this] { return cache_->inventory(); }, options_.log),
      served_{*cache_,          labels_,     options_.capacity, largest_on_disk(options_),
              options_.timeout, options_.log} {
  listener_.listen(options_.mode);
  acceptor_ = std::thread([this] { accept_all(); });
}

void Server::accept_all() {
  while (!stopping_) {
    auto socket = listener_.accept(kTick);
    peers_.remove_if([](Peer& peer) {
      const bool done = peer.done;
      if (done) peer.thread.join();
      return done;
    });
    if (!socket || peers_.size() >= kMostConnections) continue;
    Peer& peer = peers_.emplace_back();
    peer.socket = std::move(socket);
    try {
      peer.thread = std::thread([this, &peer] { attend(peer); });
    } catch (const std::system_error& error) {
      peers_.pop_back();
      options_.log(concat("no thread for a client: ", error.what()));
    }
  }
}

void Server::attend(Peer& peer) {
  Socket& socket = *peer.socket;
  socket.set_period(kTick);
  Key token{};
  bool first = false;  // Whether the session ends with this connection, on which its pings come.
  Seconds silence{};
  std::int64_t requests = 0;
  const Socket::Idle idle = [&] {
    if (!first) return;
    const std::int64_t before = std::exchange(requests, peer.session->requests());
    silence = requests == before ? silence + kTick : Seconds(0);
    if (silence < options_.client_timeout) return;
    if (const auto ended = peer.session->revoke(); ended > 0) {
      options_.log(concat("a client has been silent for ", options_.client_timeout.count(),
                          " s, and loses ", ended, " hits and transfers"));
    }
  };
  std::optional<LeaseId> unconfirmed;
  try {
    first = greet(peer, token);
    if (!first) socket.set_period(std::chrono::hours(1));
    while (peer.session) {
      const auto answer = peer.session->answer(socket.receive(protocol::kMostRequestBytes, idle));
      unconfirmed = answer.opened;
      socket.send(answer.reply, idle);
      unconfirmed.reset();
    }
  } catch (const Disconnected&) {
    if (unconfirmed) peer.session->release({&*unconfirmed, 1});
  } catch (const std::exception& error) {
    options_.log(concat("a client's call failed: ", error.what()));
  }
  if (first) {
    // A client that has broken the protocol is alive, and may write until it closes the socket.
    peer.session->end(false);
    socket.drain([] {});
    end_session(*peer.session, token);
  }
  socket.shut_down();
  if (!stopping_) peer.session.reset();
  peer.done = true;
}

bool Server::greet(Peer& peer, Key& token) {
  const Socket::Idle idle = [waited = Seconds(0)]() mutable {
    waited += kTick;
    if (waited >= kGreetingTimeout) throw Disconnected("no greeting");
  };
  Decoder message(peer.socket->receive(protocol::kMostGreetingBytes, idle));
  const auto reply = [&](const auto& content, protocol::Status status, std::span<const int> files) {
    peer.socket->send(Encoder::of(protocol::Version{}, status, content), idle, files);
  };
  std::shared_ptr<Session> session;
  bool further = false;
  try {
    protocol::check_version(message, false);
    const auto greeting = message.last<protocol::Greeting>();
    token = greeting.session;
    further = greeting.further;
    if (!further) session = std::make_shared<Session>(served_, greeting);
    const std::scoped_lock lock(mutex_);
    if (further != sessions_.contains(token))
      throw Error(further ? "the session has ended" : "the session exists");
    if (!further) sessions_[token] = session;
    session = sessions_[token].lock();
    if (session.use_count() > kMostOfOneClient) throw Error("a client has too many connections");
  } catch (const Disconnected&) {
    throw;
  } catch (const Error& error) {
    reply(std::string(error.what()), protocol::Status::refused, {});
    return false;
  }
  peer.session = session;
  try {
    reply(session->welcome(), protocol::Status::done,
          further ? std::vector<int>() : session->files());
  } catch (const Disconnected&) {
    peer.socket->shut_down();  // The caller learns of it next, and ends the session.
  }
  return !further;
}

void Server::end_session(Session& session, const Key& token) {
  {
    const std::scoped_lock lock(mutex_);
    sessions_.erase(token);
  }
  if (session.end(false) || stopping_) return;
  std::this_thread::sleep_for(kDeviceGrace);
  session.end(true);
}

// Clients that live on may still write, so their room stays theirs until no call can take it.
void Server::stop() {
  if (stopping_.exchange(true)) return;
  acceptor_.join();
  listener_.close();
  for (const Peer& peer : peers_) peer.socket->shut_down();
  for (Peer& peer : peers_) peer.thread.join();
  peers_.clear();
}

bool Server::close() {
  const std::int64_t losses = cache_->losses();
  stop();
  cache_->flush("cache serve");
  labels_.save(options_.timeout, true);
  cache_->close("cache serve");
  return cache_->losses() == losses;
}

}  // namespace tokenferry::kv
