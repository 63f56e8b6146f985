#pragma once

#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "observe/events.hpp"

namespace tokenferry::observe {

/// The counters behind the metrics. python/tokenferry/_metrics.py names their labels.
class Tallies final : public Sink {
 public:
  /// Further tenants share one label, so that users cannot swell the metrics.
  static constexpr std::size_t kMostTenants = 100;

  /// A counter's name, then the values of its labels.
  using Series = std::vector<std::string>;

  void take(const Event& event) override;
  // Any thread may call these two.
  void add(const Series& series, double amount);
  [[nodiscard]] std::map<Series, double> all() const;

 private:
  void count(const ExpertCall& call);
  void count(const Transfer& transfer);
  void count(const Lookup& lookup);
  void count(const Wait& wait);
  void count(const Refusal& refusal);
  void count(const Alert& alert);
  void count_link(const char* link, std::int64_t bytes, Seconds time);
  std::string label_of(const std::string& tenant);

  std::set<std::string> tenants_;
  mutable std::mutex mutex_;
  std::map<Series, double> counters_;
};

}  // namespace tokenferry::observe
