#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "core/deadline.hpp"
#include "kv/cache/chunk.hpp"

namespace tokenferry::kv {

/// Keeps a tenant's calls apart from its drop. Any thread may call it.
class Fences {
 public:
  /// Held by each call of a tenant for as long as it may touch a chunk.
  struct Permit {
    std::atomic<bool> fenced = false;   ///< A drop waits for it: a write commits nothing more.
    std::atomic<bool> revoked = false;  ///< The drop has stopped waiting: a read fails.
  };

  /// While it lasts, its tenant gets no permit.
  class Fence {
   public:
    Fence(Fences& fences, Pseudonym tenant);
    Fence(const Fence&) = delete;
    Fence& operator=(const Fence&) = delete;
    ~Fence();

    /// Waits for the earlier permits to end. At the deadline it revokes them, and gives false.
    bool drain(const Deadline& deadline);

   private:
    Fences& fences_;
    Pseudonym tenant_;
    std::vector<std::weak_ptr<Permit>> earlier_;
  };

  /// Null during a drop, and for a save that was `begun`, as in `Prompt`, before the end of one.
  std::shared_ptr<const Permit> permit(Pseudonym tenant, std::int64_t begun = 0);

 private:
  struct Tenant {
    std::weak_ptr<Permit> current;
    std::vector<std::weak_ptr<Permit>> fenced;
    int drops = 0;             // Under way.
    std::int64_t dropped = 0;  // When the last has ended.
  };

  Tenant& find(Pseudonym tenant);

  std::mutex mutex_;
  std::unordered_map<Pseudonym, Tenant> tenants_;
  std::size_t prune_at_ = 0;
  // No drop that `tenants_` lacks ended later. An earlier server may have made one.
  std::int64_t forgotten_drop_ = wall_time();
};

}  // namespace tokenferry::kv
