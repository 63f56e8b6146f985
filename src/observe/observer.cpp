#include "observe/observer.hpp"

#include <utility>

#include "observe/device_clock.hpp"
#include "observe/hooks.hpp"

namespace tokenferry::observe {
namespace {

constexpr std::chrono::milliseconds kRound{100};
constexpr std::chrono::seconds kDeviceTimeout{10};
constexpr std::size_t kMostAlerts = 1000;

}  // namespace

Observer::Observer(const ObserverOptions& options)
    : lossless_(options.audit && options.audit->lossless), sinks_{&tallies_, &detector_} {
  Inbox::open(lossless_);
  try {
    if (options.audit) audit_.emplace(*options.audit, options.rank);
    if (options.trace) sinks_.push_back(&trace_.emplace(*options.trace, options.rank));
  } catch (...) {
    Inbox::close();
    Inbox::take();
    if (audit_) audit_->close();
    throw;
  }
  thread_ = std::thread([this] {
    for (std::unique_lock lock(mutex_);
         !changed_.wait_for(lock, kRound, [&] { return stopping_; });) {
      lock.unlock();
      round(false);
      lock.lock();
    }
  });
}

Observer::~Observer() {
  try {
    stop();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): only `stop` can report it.
  }
}

void Observer::round(bool last) {
  auto [events, dropped] = Inbox::take();
  for (Event& event : events) receive(std::move(event));
  const Time now = Clock::now();
  for (DeviceClock clock; !unsettled_.empty(); unsettled_.pop_front()) {
    Event& event = unsettled_.front();
    const bool hopeless = now - event.time > kDeviceTimeout || unsettled_.size() > Inbox::kMost;
    if (!clock.settle(event, last || hopeless)) break;
    hand_on(event);
  }
  dropped_ += dropped;
  tallies_.add({"events_dropped"}, static_cast<double>(dropped));
  try {
    if (trace_) trace_->tick(now);
  } catch (const Error& error) {
    raise({"trace", "the trace", concat("has ended: ", ascii_only(error.what()))});
  }
  if (audit_) tick_audit(*audit_, now, dropped);
}

void Observer::tick_audit(Audit& audit, Time now, std::int64_t dropped) {
  const auto [entries, lost] = std::pair(audit.entries(), audit.lost());
  audit.lose(dropped);
  std::string fault;
  const std::int64_t disturbances = audit.disturbances();
  try {
    audit.tick(now);
  } catch (const Error& error) {
    fault = ascii_only(error.what());
  }
  tallies_.add({"audit_entries"}, static_cast<double>(audit.entries() - entries));
  tallies_.add({"audit_lost"}, static_cast<double>(audit.lost() - lost));
  if (audit.disturbances() > disturbances)
    raise({"audit", "the audit log", "was removed or shortened by someone else"});
  if (lossless_) Inbox::refuse_work(fault);
  if (!std::exchange(audit_failing_, !fault.empty()) && audit_failing_)
    raise(
        {"audit", "the audit log", concat(lossless_ ? "stops work: " : "loses entries: ", fault)});
}

void Observer::receive(Event event) {
  // The audit log has no use for the device's times, so it does not wait for them.
  const auto enter = [this](Event one) {
    if (audit_) audit_->take(one);
    unsettled_.push_back(std::move(one));
  };
  // A group may be older than the observer.
  const auto* call = std::get_if<ExpertCall>(&event.body);
  if (call != nullptr && groups_.insert(call->group).second)
    enter({Joined{call->group}, {}, call->start.begin.time});
  if (const auto* joined = std::get_if<Joined>(&event.body)) groups_.insert(joined->group);
  if (const auto* left = std::get_if<Left>(&event.body)) groups_.erase(left->group);
  enter(std::move(event));
}

void Observer::hand_on(const Event& event) {
  for (Sink* sink : sinks_) sink->take(event);
  for (const Alert& alert : detector_.raised()) raise(alert);
}

void Observer::raise(const Alert& alert) {
  for (Sink* sink : sinks_) sink->take({alert});
  if (audit_) audit_->take({alert});
  const std::scoped_lock lock(mutex_);
  if (alerts_.size() < kMostAlerts) alerts_.push_back(alert);
  changed_.notify_all();
}

std::optional<Alert> Observer::next_alert() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return stopped_ || !alerts_.empty(); });
  if (alerts_.empty()) return std::nullopt;
  Alert alert = std::move(alerts_.front());
  alerts_.pop_front();
  return alert;
}

void Observer::stop() {
  std::unique_lock lock(mutex_);
  if (std::exchange(stopping_, true)) return;
  changed_.notify_all();
  lock.unlock();
  thread_.join();
  const std::int64_t unreported = Inbox::await_promises(kDeviceTimeout);
  Inbox::close();
  dropped_ += unreported;
  if (audit_) audit_->lose(unreported);
  round(false);
  // What the device is still working on gets a second.
  for (int left = 10; !unsettled_.empty(); round(--left <= 0)) std::this_thread::sleep_for(kRound);
  try {
    if (trace_) trace_->close(dropped_);
  } catch (const Error& error) {
    raise({"trace", "the trace", concat("has ended: ", ascii_only(error.what()))});
  }
  std::exception_ptr failure;
  try {
    if (audit_) audit_->close();
  } catch (const Error&) {
    failure = std::current_exception();
  }
  sinks_.clear();
  trace_.reset();
  audit_.reset();
  lock.lock();
  stopped_ = true;
  changed_.notify_all();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tokenferry::observe
