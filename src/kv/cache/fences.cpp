#include "kv/cache/fences.hpp"

#include <algorithm>
#include <thread>
#include <utility>

#include "core/interrupt.hpp"

namespace tokenferry::kv {
namespace {

constexpr std::size_t kLeastFencedTenants = 1024;  // Before any is pruned.

}  // namespace

Fences::Fence::Fence(Fences& fences, Pseudonym tenant) : fences_(fences), tenant_(tenant) {
  const std::scoped_lock lock(fences.mutex_);
  Tenant& own = fences.find(tenant);
  if (const auto permit = std::exchange(own.current, {}).lock()) {
    permit->fenced = true;
    own.fenced.push_back(permit);
  }
  earlier_ = own.fenced;
  ++own.drops;
}

Fences::Fence::~Fence() {
  const std::scoped_lock lock(fences_.mutex_);
  Tenant& own = fences_.tenants_[tenant_];
  std::erase_if(own.fenced, [](const auto& permit) { return permit.expired(); });
  --own.drops;
  own.dropped = wall_time();
}

bool Fences::Fence::drain(const Deadline& deadline) {
  while (!std::ranges::all_of(earlier_, [](const auto& permit) { return permit.expired(); })) {
    if (deadline.passed()) {
      for (const auto& earlier : earlier_) {
        if (const auto permit = earlier.lock()) permit->revoked = true;
      }
      return false;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    InterruptScope::check();
  }
  return true;
}

std::shared_ptr<const Fences::Permit> Fences::permit(Pseudonym tenant, std::int64_t begun) {
  const std::scoped_lock lock(mutex_);
  Tenant& own = find(tenant);
  // A drop that lies ahead shows that the clock was set back.
  const std::int64_t dropped = std::max(own.dropped, forgotten_drop_);
  if (own.drops > 0 || (begun != 0 && begun < dropped && dropped <= wall_time())) return nullptr;
  auto permit = own.current.lock();
  if (!permit) own.current = permit = std::make_shared<Permit>();
  return permit;
}

Fences::Tenant& Fences::find(Pseudonym tenant) {
  if (tenants_.size() >= prune_at_) {
    std::erase_if(tenants_, [this](const auto& entry) {
      const Tenant& one = entry.second;
      const bool idle = one.current.expired() && one.fenced.empty() && one.drops == 0;
      if (idle) forgotten_drop_ = std::max(forgotten_drop_, one.dropped);
      return idle;
    });
    prune_at_ = kLeastFencedTenants + (2 * tenants_.size());
  }
  return tenants_[tenant];
}

}  // namespace tokenferry::kv
