#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "observe/audit_file.hpp"
#include "observe/events.hpp"
#include "observe/json.hpp"

namespace tokenferry::observe {

struct AuditOptions {
  std::string path;
  std::string key_file;
  /// While the log cannot be written: whether entries wait and work is refused, or they are lost.
  bool lossless = true;
  std::int64_t rotate_bytes = std::int64_t{64} << 20;
  Seconds interval{60};  ///< Over which exchanges are summed.
};

/// Turns events into the entries of an audit log.
class Audit final : public Sink {
 public:
  Audit(const AuditOptions& options, int rank);

  void take(const Event& event) override;
  /// Throws each time that the log cannot be written.
  void tick(Time now) override;
  /// For events that never came.
  void lose(std::int64_t count);
  /// Throws, with their number, if entries remain unwritten.
  void close();

  [[nodiscard]] std::int64_t entries() const { return file_.entries(); }
  [[nodiscard]] std::int64_t disturbances() const { return file_.disturbances(); }
  /// Since the start.
  [[nodiscard]] std::int64_t lost() const { return lost_; }

 private:
  struct Sum {
    Time since;
    std::int64_t calls = 0;
    std::int64_t tokens = 0;
    std::int64_t network_bytes = 0;
    std::vector<std::int64_t> received{};
  };

  void record_event(const Joined& joined, Time time);
  void record_event(const Left& left, Time time);
  void record_event(const Handshake& handshake, Time time);
  void record_event(const ExpertCall& call, Time time);
  void record_event(const Transfer& transfer, Time time);
  void record_event(const Written& written, Time time);
  void record_event(const Reset& reset, Time time);
  void record_event(const Dropped& dropped, Time time);
  void record_event(const Lookup& lookup, Time time);
  void record_event(const Refusal& refusal, Time time);
  void record_event(const KeyEvent& key, Time time);
  void record_event(const Alert& alert, Time time);
  void enter(const Members& entry) { waiting_.push_back(entry.text()); }
  /// Enters the sums that began at or before `begun`.
  void enter_sums(Time begun, Time now);
  void write();

  AuditOptions options_;
  AuditKeys keys_;
  AuditFile file_;
  std::string opening_;  // Until it is written; it is never lost.
  std::vector<std::string> waiting_;
  std::map<std::string, Sum> sums_;  // By group.
  std::int64_t lost_ = 0;
  std::int64_t lost_told_ = 0;
};

}  // namespace tokenferry::observe
