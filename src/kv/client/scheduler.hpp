#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include "core/worker.hpp"
#include "kv/client/job.hpp"
#include "tokenferry/kv_store.hpp"

namespace tokenferry::kv {

/// Decides when each job of a store runs, and on which thread. Any thread may call it.
///
/// Each kind of job has a main queue, which runs in order. A tenant with a rate has a queue of its
/// own, and so has each size of short load that passes long ones. The jobs of those side queues are
/// `sliced`: they hold a mover only for a few chunks at a time, so nobody waits long behind them.
class Scheduler {
 public:
  /// A fetch is a load that needs a lower tier, for which a hit in the pool should not wait.
  enum class Kind : std::uint8_t { save, load, fetch };

  explicit Scheduler(const KVStoreOptions& options);
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  /// Runs what is still queued, whatever the rates.
  ~Scheduler() { hurry(); }

  void submit(Kind kind, std::int64_t chunks, std::shared_ptr<Job> job);
  /// The number of jobs so far.
  std::int64_t submitted();

  /// The jobs so far no longer wait for their tenants' rates. Their bytes are still charged.
  void hurry();
  /// Hurries the jobs so far, and waits for them.
  void finish_all(const char* operation);
  /// The same for the saves alone.
  void finish_saves(const char* operation);
  /// Fails with `cause` every load that has not ended, and `with_saves` every such save.
  void abort(const std::string& cause, bool with_saves);
  /// The first failure of a save since the last call. Nobody may have waited for that save.
  std::exception_ptr take_failure();

 private:
  struct Entry {
    std::shared_ptr<Job> job;
    Kind kind;
    std::int64_t chunks;
    std::int64_t number;
  };

  struct Queue {
    double rate = 0;           // Bytes a second; 0 is no limit.
    Seconds due{};             // Since `made_`: when its earlier jobs are paid for.
    std::list<Entry> entries;  // With the one that is running.
    Worker worker;             // Has one task for each entry. Last, so that it ends first.
  };

  static constexpr int kMain = -1;

  Queue& queue_for(Kind kind, std::int64_t chunks, Job& job);
  void run_next(Queue& queue);
  /// Waits for the job that runs next.
  std::list<Entry>::iterator next(Queue& queue, std::unique_lock<std::mutex>& lock);
  /// Raises `hurried` to the newest job, and waits until `pending` has none up to it.
  void finish(const char* operation, std::int64_t& hurried, const std::set<std::int64_t>& pending);
  [[nodiscard]] Seconds now() const { return Deadline::Clock::now() - made_; }

  Seconds timeout_;
  bool short_loads_pass_;
  Deadline::Clock::time_point made_ = Deadline::Clock::now();
  std::mutex mutex_;
  std::condition_variable ended_;
  std::condition_variable hurrying_;
  std::int64_t submitted_ = 0;
  std::set<std::int64_t> pending_;  // The jobs' numbers.
  std::set<std::int64_t> pending_saves_;
  std::int64_t hurried_ = 0;  // The number up to which jobs ignore their rate.
  std::int64_t hurried_saves_ = 0;
  std::exception_ptr failure_;
  // Last, so that their jobs end before the rest does.
  std::map<std::pair<Kind, int>, Queue> by_size_;  // `kMain`, or a class of short loads.
  std::map<std::string, Queue> by_tenant_;
};

}  // namespace tokenferry::kv
