#include "record/key_ring.hpp"

#include <limits>

#include "core/check.hpp"

namespace tokenferry::record {
namespace {

SecretKey fresh_secret() {
  return with_wiped_stack([] { return SecretKey(random_key()); });
}

SecretKey derived_secret(const SecretKey& key, const Digest& salt, std::string_view purpose) {
  return with_wiped_stack([&] { return SecretKey(hkdf_sha256(key, salt, purpose)); });
}

TenantKeys fresh_tenant(std::uint32_t id) { return {fresh_secret(), {{id, fresh_secret()}}}; }

std::span<const std::string> at_least_one(const char* operation, const KeyRing::Tenants& tenants) {
  if (tenants.empty()) refuse(operation, "tenants must name at least one, got none");
  return tenants;
}

}  // namespace

KeyRing KeyRing::random() {
  KeyRing ring;
  ring.tenants_[std::nullopt] = fresh_tenant(1);
  ring.derive_identity();
  return ring;
}

KeyRing KeyRing::blank() {
  KeyRing ring;
  ring.tenants_[std::nullopt] = {SecretKey(), {{1, SecretKey()}}};
  ring.derive_identity();
  return ring;
}

void KeyRing::derive_identity() {
  const SecretKey& first = tenants_.begin()->second.naming;
  id_ = derived_secret(first, {}, "tokenferry ring");
  audit_ = derived_secret(first, {}, "tokenferry audit");
}

const char* KeyRing::denial(const std::string& tenant) const {
  if (revoked_.contains(tenant)) return ": the key file has revoked this tenant";
  const bool known = tenants_.contains(tenant) || tenants_.contains(std::nullopt);
  return known ? nullptr : ": the key file has no keys for this tenant";
}

TenantKeys KeyRing::of(const char* operation, const std::string& tenant) const {
  if (const char* reason = denial(tenant)) throw AccessDenied(concat(operation, reason));
  if (const auto listed = tenants_.find(tenant); listed != tenants_.end()) return listed->second;

  Sha256 sha;
  sha.add(std::as_bytes(std::span(tenant)));
  const Digest salt = sha.finish();
  const TenantKeys& common = tenants_.at(std::nullopt);
  TenantKeys keys{derived_secret(common.naming, salt, "tokenferry name"), {}};
  for (const auto& [id, key] : common.sealing)
    keys.sealing.emplace(id, derived_secret(key, salt, "tokenferry seal"));
  return keys;
}

TenantKeys KeyRing::of_named(const char* operation, const std::string& tenant) const {
  if (const char* reason = denial(tenant))
    throw AccessDenied(concat(operation, reason, ": '", tenant, "'"));
  return of(operation, tenant);
}

KeyFileSummary KeyRing::summary() const {
  KeyFileSummary summary{role_, to_hex(id_), generation_, {}, {revoked_.begin(), revoked_.end()}};
  for (const auto& [name, keys] : tenants_) {
    summary.tenants.push_back({name, {}});
    for (const auto& [id, key] : keys.sealing) summary.tenants.back().key_ids.push_back(id);
  }
  return summary;
}

void KeyRing::require_administrator(const char* operation) const {
  if (role_ == KeyRole::administrator) return;
  throw AccessDenied(
      concat(operation, ": the key file must have the role administrator, got ", name_of(role_)));
}

KeyRing KeyRing::issued(const char* operation, KeyRole role) const {
  require_administrator(operation);
  KeyRing ring;
  ring.role_ = role;
  ring.id_ = id_;
  ring.audit_ = audit_;
  ring.generation_ = generation_;
  return ring;
}

KeyRing KeyRing::for_worker(const char* operation, const Tenants& tenants) const {
  KeyRing ring = issued(operation, KeyRole::worker);
  for (const std::string& tenant : at_least_one(operation, tenants))
    ring.tenants_[tenant] = of_named(operation, tenant);
  return ring;
}

KeyRing KeyRing::for_auditor(const char* operation) const {
  return issued(operation, KeyRole::auditor);
}

KeyRing KeyRing::next_generation(const char* operation) const {
  require_administrator(operation);
  if (generation_ == std::numeric_limits<std::uint32_t>::max())
    refuse(operation, "the key file has used the last key id, ", generation_);
  KeyRing ring = *this;
  ++ring.generation_;
  return ring;
}

KeyRing KeyRing::rotated(const char* operation, const std::optional<Tenants>& tenants) const {
  KeyRing ring = next_generation(operation);
  const auto rotate = [&](TenantKeys& keys) { keys.sealing[ring.generation_] = fresh_secret(); };
  if (!tenants) {
    for (auto& [tenant, keys] : ring.tenants_) rotate(keys);
    return ring;
  }
  // A tenant whose keys were derived is listed with those, so that they still open its data.
  for (const std::string& tenant : at_least_one(operation, *tenants))
    rotate(ring.tenants_[tenant] = of_named(operation, tenant));
  return ring;
}

KeyRing KeyRing::replaced(const char* operation, const std::optional<Tenants>& tenants) const {
  KeyRing ring = next_generation(operation);
  if (!tenants) {
    for (auto& [tenant, keys] : ring.tenants_) keys = fresh_tenant(ring.generation_);
    return ring;
  }
  for (const std::string& tenant : at_least_one(operation, *tenants)) {
    ring.tenants_[tenant] = fresh_tenant(ring.generation_);
    ring.revoked_.erase(tenant);
  }
  return ring;
}

KeyRing KeyRing::revoking(const char* operation, const Tenants& tenants) const {
  KeyRing ring = next_generation(operation);
  for (const std::string& tenant : at_least_one(operation, tenants)) {
    if (denial(tenant) != nullptr && !revoked_.contains(tenant))
      refuse(operation, "the key file has no tenant '", tenant, "'");
    ring.tenants_.erase(tenant);
    ring.revoked_.insert(tenant);
  }
  return ring;
}

}  // namespace tokenferry::record
