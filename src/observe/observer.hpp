#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "observe/audit.hpp"
#include "observe/detector.hpp"
#include "observe/tallies.hpp"
#include "observe/trace.hpp"

namespace tokenferry::observe {

struct ObserverOptions {
  int rank = 0;
  std::optional<std::string> trace{};
  std::optional<AuditOptions> audit{};
};

/// Takes the process's events ten times a second on a thread of its own, so that the engine never
/// formats or writes anything, and hands them to the sinks in the order in which they were posted.
class Observer {
 public:
  explicit Observer(const ObserverOptions& options);
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;
  ~Observer();

  [[nodiscard]] const Tallies& tallies() const { return tallies_; }
  /// Blocks. Nothing once the observer has stopped and all alerts have been taken.
  std::optional<Alert> next_alert();
  /// Finishes the files. Throws if the audit log could not be completed.
  void stop();

 private:
  void round(bool last);
  void receive(Event event);
  void hand_on(const Event& event);
  void raise(const Alert& alert);
  void tick_audit(Audit& audit, Time now, std::int64_t dropped);

  bool lossless_;
  std::optional<Audit> audit_;
  std::optional<Trace> trace_;
  Tallies tallies_;
  Detector detector_;
  std::vector<Sink*> sinks_;  // Those that need the device's times.
  // The thread's.
  std::deque<Event> unsettled_;
  std::set<std::weak_ptr<const Group>, std::owner_less<>> groups_;
  std::int64_t dropped_ = 0;
  bool audit_failing_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Alert> alerts_;
  bool stopping_ = false;
  bool stopped_ = false;
  std::thread thread_;
};

}  // namespace tokenferry::observe
