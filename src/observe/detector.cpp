#include "observe/detector.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <iomanip>
#include <numeric>

#include "observe/json.hpp"
#include "observe/links.hpp"

namespace tokenferry::observe {
namespace {

using namespace std::chrono_literals;

constexpr auto kCalm = 5min;
constexpr auto kStep = 5s;
constexpr std::int64_t kLearningWindows = 18;
constexpr std::size_t kUnlearntWindows = 6;
constexpr double kMeanWindows = 120;   // Ten minutes of activity.
constexpr double kPeakFading = 0.998;  // To half in thirty.
constexpr double kLeastSpike = 16 << 20;
constexpr std::int64_t kLeastTimedBytes = 1 << 20;  // Less would show latency, and no rate.
constexpr std::int64_t kLearningRates = 20;

std::string rounded(double number) { return concat(std::setprecision(3), number); }

}  // namespace

bool stands_out(std::span<const double> charges) {
  const double worst = std::ranges::max(charges);
  const double rest = std::reduce(charges.begin(), charges.end()) - worst;
  return worst >= std::max(3 * rest / static_cast<double>(charges.size() - 1), rest / 3);
}

bool Detector::Calm::broken(Time time) {
  if (time < until) return false;
  until = time + kCalm;
  return true;
}

void Detector::take(const Event& event) {
  const auto timed = [&](const char* link, std::int64_t bytes, Seconds taken) {
    rate(link, event.time, bytes, taken);
  };
  if (const auto* call = std::get_if<ExpertCall>(&event.body)) {
    const std::string& group = call->group->id;
    for (int rank = 0; rank < std::ssize(call->received); ++rank) {
      if (call->received[rank] == 0) continue;
      volume("rank " + std::to_string(rank) + " of group " + group, false, event.time,
             static_cast<double>(call->received[rank]));
    }
    for_each_link(*call, timed);
    waits(group, event.time, call->earlier_waits);
  } else if (const auto* transfer = std::get_if<Transfer>(&event.body)) {
    volume(transfer->tenant, true, event.time, static_cast<double>(transfer->bytes));
    for_each_link(*transfer, timed);
  } else if (const auto* refusal = std::get_if<Refusal>(&event.body)) {
    failure(refusal->kind, event.time);
  } else if (const auto* left = std::get_if<Left>(&event.body)) {
    groups_.erase(left->group->id);
  }
}

void Detector::Volume::advance(Time time) {
  // Idle windows teach nothing, or every morning would be a spike.
  for (const std::int64_t now = time.time_since_epoch() / kStep; step < now;) {
    if (window() == 0) {
      step = now;
      break;
    }
    if (time >= learns) unlearnt.push_back(window());
    if (unlearnt.size() > kUnlearntWindows) {
      mean += (unlearnt[0] - mean) / std::min(static_cast<double>(++windows), kMeanWindows);
      peak = std::max(unlearnt[0], peak * kPeakFading);
      unlearnt.erase(unlearnt.begin());
    }
    recent = {recent[1], recent[2], 0};
    ++step;
  }
}

void Detector::volume(const std::string& subject, bool of_tenant, Time time, double bytes) {
  if (volumes_.size() >= kMostSubjects && time >= next_sweep_) {
    const std::int64_t stale = (time - 1h).time_since_epoch() / kStep;
    std::erase_if(volumes_, [&](const auto& entry) { return entry.second.step < stale; });
    next_sweep_ = time + 1min;
  }
  std::pair key(of_tenant, std::string(shortened(subject, 256)));
  if (volumes_.size() >= kMostSubjects && !volumes_.contains(key)) key = {false, "(others)"};
  Volume& one = volumes_[key];
  one.advance(time);
  one.recent[2] += bytes;
  const double limit = std::max({4 * one.mean, 2 * one.peak, kLeastSpike});
  if (one.windows < kLearningWindows || one.window() <= limit || !one.calm.broken(time)) return;
  // A short spike must not raise the bar for the next. One that lasts is the new normal.
  one.learns = time + 2min;
  one.unlearnt.clear();
  raised_.push_back({"spike", key.first ? subject : key.second,
                     concat("moved ", rounded(one.window() / 1e9), " GB in 15 s; ",
                            rounded(one.mean / 1e9), " GB is usual"),
                     key.first});
}

void Detector::rate(const std::string& link, Time time, std::int64_t bytes, Seconds taken) {
  if (bytes < kLeastTimedBytes || taken <= 0s) return;
  Rate& one = rates_[{link, std::bit_width(static_cast<std::uint64_t>(bytes))}];
  const double rate = static_cast<double>(bytes) / taken.count();
  const double usual = std::exp(one.usual);
  if (one.samples < kLearningRates || 2 * rate > usual) {
    one.usual += (std::log(rate) - one.usual) / std::min(static_cast<double>(++one.samples), 1e3);
    one.slow = 0;
    return;
  }
  if (one.slow++ == 0) one.slow_since = time;
  if (one.slow < 8 || time - one.slow_since < 2s || !slow_links_[link].broken(time)) return;
  raised_.push_back(
      {"slow_link", link,
       concat("carries ", rounded(rate / 1e9), " GB/s; ", rounded(usual / 1e9), " GB/s is usual")});
}

void Detector::waits(const std::string& group, Time time, const std::vector<Seconds>& by_rank) {
  if (by_rank.size() < 2) return;
  Lateness& one = groups_[group];
  if (one.calls++ == 0) {
    one.since = time;
    one.charges.assign(by_rank.size(), 0);
    return;  // These waits came before `since`.
  }
  // The rank that came last has waited least, so no clocks need agree.
  const auto last = std::ranges::min_element(by_rank);
  const Seconds others = std::reduce(by_rank.begin(), by_rank.end()) - *last;
  one.charges[last - by_rank.begin()] += ((others / (by_rank.size() - 1)) - *last).count();
  const Seconds span = time - one.since;
  if (span < kStep || one.calls < 16) return;
  one.calls = 0;
  const auto worst = std::ranges::max_element(one.charges);
  if (*worst < 0.2 * span.count() || !stands_out(one.charges) || !one.calm.broken(time)) return;
  raised_.push_back({"straggler", concat("rank ", worst - one.charges.begin(), " of group ", group),
                     concat("kept the others waiting for ", rounded(*worst), " of ",
                            rounded(span.count()), " s")});
}

void Detector::failure(const std::string& kind, Time time) {
  auto& [times, calm] = failures_[kind];
  times.push_back(time);
  if (times.size() > 3) times.pop_front();
  if (times.size() == 3 && time - times.front() <= kCalm && calm.broken(time))
    raised_.push_back({kind, "this process", concat("had 3 ", kind, " failures in 5 minutes")});
}

}  // namespace tokenferry::observe
