#include "kv/client/drop.hpp"

#include "kv/cache/server/connection.hpp"
#include "kv/cache/tiers/stopped.hpp"
#include "observe/audit_line.hpp"
#include "observe/hooks.hpp"

namespace tokenferry::kv {
std::map<std::string, std::int64_t> counts_of(const Erasures& erasures) {
  std::map<std::string, std::int64_t> counts;
  for (const auto& [tier, one] : erasures) {
    counts[tier + "_chunks"] = one.chunks;
    counts[tier + "_bytes"] = one.bytes;
    if (one.unattributed > 0) counts[tier + "_unattributed_chunks"] = one.unattributed;
  }
  return counts;
}

std::string shortfall_of(const Erasures& erasures, const char* remedy) {
  std::string text;
  const auto add = [&](const auto&... parts) {
    text += concat(text.empty() ? "" : "; ", parts...);
  };
  for (const auto& [tier, one] : erasures) {
    if (!one.failure.empty()) add(tier, ": ", one.failure);
    if (one.unattributed == 0) continue;
    add(tier, ": ", one.unattributed,
        " chunks name no tenant, being damaged or of release 0.1.0, and stay (", remedy,
        " erases them, whoever's they are)");
  }
  return text;
}

void audit_drop(const std::string& tenant, const Erasures& erasures) {
  if (!observe::on()) return;
  observe::post(
      {observe::Dropped{tenant, counts_of(erasures), shortfall_of(erasures, "").empty()}});
}

Erasures drop_without_store(const DropTarget& target, const std::string& tenant,
                            const std::optional<std::string>& key_file, bool unattributed) {
  const char* operation = "cache drop";
  const auto ring =
      key_file ? record::KeyRing::read(operation, *key_file) : record::KeyRing::blank();
  const DropOrder order{pseudonym_of(observe::AuditKeys(ring).pseudonym(tenant)), unattributed};
  auto all = target.socket ? ask_to_drop(operation, *target.socket, order)
                           : drop_in_stopped_tiers(target.disk, ring.id(), target.remote, order);
  audit_drop(tenant, all);
  return all;
}

}  // namespace tokenferry::kv
