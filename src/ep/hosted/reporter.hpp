#pragma once

#include <algorithm>
#include <chrono>
#include <memory>
#include <string>
#include <utility>

#include "ep/hosted/itinerary.hpp"
#include "ep/operation.hpp"
#include "observe/hooks.hpp"

namespace tokenferry::ep {

/// Tells an observer what a `Router`'s group does, as `Witness` does for an engine's. All times
/// are the host's.
class Reporter {
 public:
  explicit Reporter(observe::Group group)
      : group_(std::make_shared<observe::Group>(std::move(group))) {}

  void join() const {
    if (observe::on()) observe::post({observe::Joined{group_}});
  }

  void leave(const std::string& cause) const {
    if (observe::on()) observe::post({observe::Left{group_, cause}});
  }

  void start(Operation& operation) const {
    if (!observe::on()) return;
    operation.account = std::make_unique<observe::Exchange>(
        observe::Exchange{group_, operation.name, calls_ + 1, operation.routing->tokens});
    operation.account->start.begin = {observe::Clock::now()};
  }

  void started(Operation& operation) {
    ++calls_;
    if (operation.account) operation.account->start.end = {observe::Clock::now()};
  }

  static void traded(observe::Exchange& account, Notes notes, observe::Time posted,
                     std::chrono::nanoseconds waited) {
    account.traded = posted + waited;
    account.waited = waited;
    for (const Note* note : notes) {
      // Another host's note may hold any number.
      const auto earlier = std::clamp<std::int64_t>(note->waited, 0, std::int64_t{1} << 50);
      account.earlier_waits.emplace_back(std::chrono::nanoseconds(earlier));
    }
  }

  static void arrived(Operation& operation, const Itinerary& itinerary, Seconds network,
                      std::int64_t network_bytes) {
    if (!operation.account) return;
    observe::Exchange& account = *operation.account;
    std::int64_t row_bytes = 0;
    for (const Plane& plane : operation.payload.planes) row_bytes += plane.bytes();
    account.received.resize(itinerary.shape.ranks());
    for (const Hop& hop : (operation.outward() ? itinerary.out : itinerary.back).hops) {
      for (int rank = 0; rank < itinerary.shape.ranks(); ++rank) {
        account.received[rank] += hop.received[rank] * row_bytes;
      }
    }
    account.network = network;
    account.network_bytes = network_bytes;
    account.arrived = {observe::Clock::now()};
  }

  static void finish(Operation& operation) {
    if (operation.account) operation.account->finish.begin = {observe::Clock::now()};
  }

  /// A call whose rows never arrived leaves no account. One that nobody waited for does.
  static void finished(Operation& operation) {
    const auto account = std::move(operation.account);
    if (!account || account->received.empty()) return;
    const bool awaited = account->finish.begin.time != observe::Time{};
    account->finish.end = {awaited ? observe::Clock::now() : account->landed()};
    if (!awaited) account->finish.begin = account->finish.end;
    observe::post({std::move(*account)});
  }

 private:
  std::shared_ptr<const observe::Group> group_;
  std::int64_t calls_ = 0;
};

}  // namespace tokenferry::ep
