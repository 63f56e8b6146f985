#include "observe/tallies.hpp"

#include "observe/json.hpp"
#include "observe/links.hpp"

namespace tokenferry::observe {

void Tallies::add(const Series& series, double amount) {
  const std::scoped_lock lock(mutex_);
  counters_[series] += amount;
}

std::map<Tallies::Series, double> Tallies::all() const {
  const std::scoped_lock lock(mutex_);
  return counters_;
}

std::string Tallies::label_of(const std::string& tenant) {
  const std::string label(shortened(tenant, 64));
  if (tenants_.size() < kMostTenants) tenants_.insert(label);
  return tenants_.contains(label) ? label : "(others)";
}

void Tallies::take(const Event& event) {
  std::visit(
      [&](const auto& body) {
        if constexpr (requires { count(body); }) count(body);
      },
      event.body);
}

void Tallies::count_link(const char* link, std::int64_t bytes, Seconds time) {
  add({"link_bytes", link}, static_cast<double>(bytes));
  add({"link_seconds", link}, time.count());
}

void Tallies::count(const ExpertCall& call) {
  add({"calls", call.name}, 1);
  add({"exposed_seconds", call.name}, (call.start.length() + call.finish.length()).count());
  add({"rank_wait_seconds"}, call.waited.count());
  for_each_link(call, [this](auto... use) { count_link(use...); });
}

void Tallies::count(const Transfer& transfer) {
  add({"calls", transfer.name}, 1);
  add({"kv_bytes", transfer.name, label_of(transfer.tenant)}, static_cast<double>(transfer.bytes));
  for_each_link(transfer, [this](auto... use) { count_link(use...); });
}

void Tallies::count(const Lookup& lookup) {
  const std::string tenant = label_of(lookup.tenant);
  add({"calls", "lookup"}, 1);
  add({"exposed_seconds", "lookup"}, lookup.call.length().count());
  add({"lookup_tokens", tenant}, static_cast<double>(lookup.tokens));
  add({"hit_tokens", tenant}, static_cast<double>(lookup.hit_tokens));
}

void Tallies::count(const Wait& wait) {
  add({"exposed_seconds", wait.name}, wait.call.length().count());
}

void Tallies::count(const Refusal& refusal) { add({"refusals", refusal.kind}, 1); }

void Tallies::count(const Alert& alert) { add({"alerts", alert.kind}, 1); }

}  // namespace tokenferry::observe
