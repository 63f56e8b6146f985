#pragma once

#include <map>
#include <memory>
#include <variant>
#include <vector>

#include "observe/events.hpp"

namespace tokenferry::observe {

/// Turns the stamps of one round of events into the host's time. It compares each with a stamp of
/// its own that the host has just seen pass, so the two clocks have no time to drift apart.
class DeviceClock {
 public:
  /// False while the device has still to reach a stamp, unless that has been `hopeless` for too
  /// long. Where the device gives no answer, the times at which the host queued the work remain.
  bool settle(Event& event, bool hopeless) {
    const auto moments = stamped(event);
    try {
      for (const Moment* moment : moments) {
        if (!event.backend->passed(moment->stamp)) return hopeless;
      }
      for (Moment* moment : moments) {
        const Moment& anchor = anchor_of(event.backend);
        moment->time = anchor.time - std::chrono::round<Clock::duration>(
                                         event.backend->between(moment->stamp, anchor.stamp));
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the engine's own calls report it.
    }
    return true;
  }

 private:
  static std::vector<Moment*> stamped(Event& event) {
    std::vector<Moment*> all;
    if (auto* call = std::get_if<ExpertCall>(&event.body)) {
      all = {&call->start.begin, &call->start.end, &call->arrived, &call->finish.begin,
             &call->finish.end};
    } else if (auto* transfer = std::get_if<Transfer>(&event.body)) {
      all = {&transfer->ready};
    } else if (auto* wait = std::get_if<Wait>(&event.body)) {
      all = {&wait->call.begin, &wait->call.end};
    }
    std::erase_if(all, [](const Moment* moment) { return !moment->stamp; });
    return all;
  }

  const Moment& anchor_of(const std::shared_ptr<device::Backend>& backend) {
    const auto [found, fresh] = anchors_.try_emplace(backend);
    Moment& anchor = found->second;
    if (fresh) {
      const auto stream = backend->make_stream();
      const auto stamp = backend->stamp({stream.get()});
      backend->finish(stamp, Seconds(1));
      anchor = {Clock::now(), stamp};
    }
    if (!anchor.stamp) throw Error("the device does not answer");
    return anchor;
  }

  std::map<std::shared_ptr<device::Backend>, Moment> anchors_;
};

}  // namespace tokenferry::observe
