#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/file_descriptor.hpp"
#include "core/file_lock.hpp"
#include "observe/events.hpp"
#include "observe/json.hpp"

namespace tokenferry::observe {

/// Writes Chrome's trace format; docs/reference/formats.md has the events.
class Trace final : public Sink {
 public:
  /// Replaces the file, unless another observer is writing it.
  Trace(std::string path, int rank);

  void take(const Event& event) override;
  /// After a fault it writes no more.
  void tick(Time now) override;
  void close(std::int64_t dropped);

 private:
  void add(const Joined& joined, Time time);
  void add(const Left& left, Time time);
  void add(const ExpertCall& call, Time time);
  void add(const Transfer& transfer, Time time);
  void add(const Lookup& lookup, Time time);
  void add(const Wait& wait, Time time);
  void add(const Served& served, Time time);
  void add(const Alert& alert, Time time);

  void write(const Members& event);
  void instant(const char* category, std::string_view name, Time time, const Members& details);
  void span(const std::string& category, std::string_view name, Time begin, Time end,
            const Members& details = {});
  void write_slots(Time time);

  /// Spans on one of Chrome's threads must nest, so those that overlap get a thread each.
  struct Lane {
    int thread;
    Time end;
  };

  /// The dispatches of a group since its last `experts` event.
  struct Slots {
    std::vector<std::int64_t> by_expert;
    std::vector<std::int64_t> by_rank;
    bool placed = false;
  };

  std::string path_;
  FileLock lock_;
  FileDescriptor file_;
  int rank_;
  std::chrono::nanoseconds epoch_;  // Of the steady clock, since 1970.
  std::string text_ = "[\n";
  std::int64_t written_ = 0;
  const char* separator_ = "";
  int threads_ = 0;
  std::map<std::string, std::vector<Lane>> lanes_;
  std::map<std::string, Slots> slots_;  // By group.
  Time slots_due_;
};

}  // namespace tokenferry::observe
