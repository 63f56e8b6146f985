#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "observe/events.hpp"

namespace tokenferry::observe {

/// The rule for a straggler, in alerts and in reports. The rank that comes last to a call is
/// charged what it cost the others: their mean wait, minus its own. Returns whether the highest of
/// the ranks' total charges exceeds the rest by far.
bool stands_out(std::span<const double> charges);

/// Holds each tenant, peer and link against its own history; docs/guides/observe.md has the rules.
/// It reads no clock, and its memory is bounded.
class Detector final : public Sink {
 public:
  static constexpr std::size_t kMostSubjects = 4096;

  void take(const Event& event) override;
  /// The alerts since the last call.
  std::vector<Alert> raised() { return std::exchange(raised_, {}); }

  void volume(const std::string& subject, bool of_tenant, Time time, double bytes);
  void rate(const std::string& link, Time time, std::int64_t bytes, Seconds taken);
  void waits(const std::string& group, Time time, const std::vector<Seconds>& by_rank);
  void failure(const std::string& kind, Time time);

 private:
  /// One cause raises one alert in five minutes.
  struct Calm {
    Time until = Time::min();
    bool broken(Time time);
  };

  /// Bytes in the last three steps, and what such windows held while the subject was active.
  struct Volume {
    std::int64_t step = 0;
    std::array<double, 3> recent{};
    std::vector<double> unlearnt;  // The newest windows wait, or a spike's onset would hide it.
    std::int64_t windows = 0;
    double mean = 0;
    double peak = 0;
    Calm calm;
    Time learns = Time::min();

    [[nodiscard]] double window() const { return recent[0] + recent[1] + recent[2]; }
    void advance(Time time);
  };

  struct Rate {
    std::int64_t samples = 0;
    double usual = 0;  // The mean of the logarithms.
    std::int64_t slow = 0;
    Time slow_since;
  };

  struct Lateness {
    Time since;
    std::int64_t calls = 0;
    std::vector<double> charges;  // Seconds, by rank.
    Calm calm;
  };

  std::map<std::pair<bool, std::string>, Volume> volumes_;
  Time next_sweep_ = Time::min();
  std::map<std::pair<std::string, int>, Rate> rates_;  // By link, and by the size's binary digits.
  std::map<std::string, Calm> slow_links_;
  std::map<std::string, Lateness> groups_;
  std::map<std::string, std::pair<std::deque<Time>, Calm>> failures_;
  std::vector<Alert> raised_;
};

}  // namespace tokenferry::observe
