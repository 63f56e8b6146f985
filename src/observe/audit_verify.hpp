#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "observe/audit_line.hpp"

namespace tokenferry::observe {

struct AuditFinding {
  std::string kind;  ///< "edited", "removed", "reordered", "unclosed", "pruned" or "gap".
  std::string file;
  std::int64_t line;
  std::string message;
};

struct AuditVerdict {
  static constexpr std::size_t kMostOfAKind = 100;

  std::int64_t files = 0;
  std::int64_t entries = 0;  ///< That are sound.
  std::int64_t last = 0;     ///< The highest number among those.
  std::vector<AuditFinding> findings{};
};

/// Reads a log's full files and then the log. Throws where there is nothing to check.
AuditVerdict verify_audit(const std::string& path, const AuditKeys& keys);

}  // namespace tokenferry::observe
