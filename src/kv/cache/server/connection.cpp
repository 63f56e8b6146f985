#include "kv/cache/server/connection.hpp"

#include <algorithm>
#include <utility>

#include "core/interrupt.hpp"

namespace tokenferry::kv {
namespace {

constexpr int kMostCalls = 16;  // At once.

}  // namespace

void Releases::add(LeaseId lease) {
  const std::scoped_lock lock(mutex_);
  leases_.insert(lease);
  changed_.notify_all();
}

std::vector<LeaseId> Releases::pending() {
  const std::scoped_lock lock(mutex_);
  const auto count = std::min(std::ssize(leases_), protocol::kMostLeases);
  return {leases_.begin(), std::next(leases_.begin(), count)};
}

void Releases::confirm(std::span<const LeaseId> leases) {
  const std::scoped_lock lock(mutex_);
  for (const LeaseId lease : leases) leases_.erase(lease);
}

void Releases::await(Seconds patience) {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, Deadline(patience).end(), [&] { return woken_ || !leases_.empty(); });
  woken_ = false;
}

void Releases::wake() {
  const std::scoped_lock lock(mutex_);
  woken_ = true;
  changed_.notify_all();
}

Connection::Connection(std::string path, protocol::Greeting greeting, Seconds timeout,
                       std::shared_ptr<Releases> releases, const std::atomic<bool>& stop,
                       Seconds silence)
    : path_(std::move(path)),
      greeting_(std::move(greeting)),
      silence_(silence),
      timeout_(std::max(timeout, silence)),
      releases_(std::move(releases)),
      stop_(stop) {
  greeting_.session = record::random_key();
  first_ = greet(false);
}

std::unique_ptr<Socket> Connection::greet(bool further) {
  const auto idle = idle_for(silence_);
  auto socket = Socket::connect(path_, kInterruptPeriod, idle);
  protocol::Greeting greeting = greeting_;
  greeting.further = further;
  socket->send(Encoder::of(protocol::Version{}, greeting), idle);
  Decoder reply(socket->receive(protocol::kMostGreetingBytes, idle, further ? nullptr : &files_));
  protocol::check_version(reply, true);
  const auto welcome = protocol::decode_reply<protocol::Welcome>(reply);
  if (!further) welcome_ = welcome;
  return socket;
}

std::shared_ptr<const device::SharedMemory> Connection::map_memory() {
  const auto files = std::exchange(files_, {});
  if (files.size() != 2 || welcome_.own_bytes < protocol::kBlankBytes)
    throw Disconnected("the server did not pass its pool");
  using Part = device::SharedMemory::Part;
  return std::make_shared<device::SharedMemory>(std::array{
      Part{files[0].get(), welcome_.capacity}, Part{files[1].get(), welcome_.own_bytes}});
}

std::unique_ptr<Socket> Connection::borrow() {
  require_standing();
  std::unique_lock lock(mutex_);
  if (!wait_interruptibly(returned_, lock, timeout_, [&] { return borrowed_ < kMostCalls; }))
    throw Disconnected(concat("the server did not answer in ", timeout_.count(), " s"));
  ++borrowed_;
  if (!idle_.empty()) {
    auto socket = std::move(idle_.back());
    idle_.pop_back();
    return socket;
  }
  lock.unlock();
  try {
    return greet(true);
  } catch (const Error& error) {  // Another server may have the path by now.
    give_back(nullptr);
    throw Disconnected(error.what());
  } catch (...) {
    give_back(nullptr);
    throw;
  }
}

void Connection::give_back(std::unique_ptr<Socket> socket) {
  const std::scoped_lock lock(mutex_);
  if (socket) idle_.push_back(std::move(socket));
  --borrowed_;
  returned_.notify_one();
}

Socket::Idle Connection::idle_for(Seconds patience) const {
  return [this, patience, waited = Seconds(0)]() mutable {
    require_standing();
    InterruptScope::check();
    waited += kInterruptPeriod;
    if (waited >= patience)
      throw Disconnected(concat("the server did not answer in ", patience.count(), " s"));
  };
}

void Connection::require_standing() const {
  if (given_up_ || stop_) throw Disconnected("the connection has ended");
}

namespace {

template <class Ask>
auto ask_once(const char* operation, const std::string& path, Seconds timeout, const Ask& ask) try {
  check_socket_path(operation, path);
  const std::atomic<bool> never = false;
  Connection connection(path, {}, timeout, std::make_shared<Releases>(), never);
  return ask(connection);
} catch (const InvalidArgument&) {
  throw;
} catch (const AccessDenied& error) {
  throw AccessDenied(concat(operation, ": ", path, ": ", error.what()));
} catch (const Error& error) {
  throw Error(concat(operation, ": no answer from a server at ", path, ": ", error.what()));
}

}  // namespace

protocol::Report::Reply ask_for_report(const char* operation, const std::string& path) {
  return ask_once(operation, path, Seconds(30),
                  [](Connection& server) { return server.call(protocol::Report{}); });
}

Erasures ask_to_drop(const char* operation, const std::string& path, const DropOrder& order) {
  return ask_once(operation, path, std::chrono::hours(1), [&](Connection& server) {
    auto all = server.call(protocol::Drop{digits_of(order.tenant), order.unattributed});
    protocol::check_erasures(all);
    return all;
  });
}

}  // namespace tokenferry::kv
