#include "kv/client/scheduler.hpp"

#include <algorithm>
#include <bit>
#include <chrono>

#include "core/interrupt.hpp"
#include "core/secret_memory.hpp"

namespace tokenferry::kv {
namespace {

// A load passes once the loads ahead that are at least twice its length come to more than this
// many times its length. Loads of similar length keep their order.
constexpr std::int64_t kMostWaitFactor = 4;
// An idle tenant may catch up by this much.
constexpr Seconds kBurst{1};

/// Loads of one class differ less than fourfold, so none waits long behind another.
int size_class(std::int64_t chunks) {
  return (static_cast<int>(std::bit_width(static_cast<std::uint64_t>(chunks))) + 1) / 2;
}

}  // namespace

Scheduler::Scheduler(const KVStoreOptions& options)
    : timeout_(options.timeout), short_loads_pass_(options.short_loads_pass) {
  for (const auto& [tenant, quota] : options.quotas) {
    if (quota.rate) by_tenant_[tenant].rate = static_cast<double>(*quota.rate);
  }
}

void Scheduler::submit(Kind kind, std::int64_t chunks, std::shared_ptr<Job> job) {
  const std::scoped_lock lock(mutex_);
  Queue& queue = queue_for(kind, chunks, *job);
  queue.worker.submit([this, &queue] { run_next(queue); });
  queue.entries.push_back({std::move(job), kind, chunks, ++submitted_});
  pending_.insert(submitted_);
  if (kind == Kind::save) pending_saves_.insert(submitted_);
}

Scheduler::Queue& Scheduler::queue_for(Kind kind, std::int64_t chunks, Job& job) {
  if (const auto own = by_tenant_.find(job.account().tenant); own != by_tenant_.end()) {
    job.sliced = true;
    return own->second;
  }
  Queue& main = by_size_[{kind, kMain}];
  if (kind == Kind::save || !short_loads_pass_) return main;
  std::int64_t longer = 0;
  for (const Entry& ahead : main.entries) {
    if (ahead.chunks >= 2 * chunks) longer += ahead.chunks;
    if (longer <= kMostWaitFactor * chunks) continue;
    job.sliced = true;
    return by_size_[{kind, size_class(chunks)}];
  }
  return main;
}

std::list<Scheduler::Entry>::iterator Scheduler::next(Queue& queue,
                                                      std::unique_lock<std::mutex>& lock) {
  const auto hurried = [this](const Entry& entry) {
    return entry.number <=
           (entry.kind == Kind::save ? std::max(hurried_, hurried_saves_) : hurried_);
  };
  while (queue.rate > 0) {
    const auto urgent = std::ranges::find_if(queue.entries, hurried);
    if (urgent != queue.entries.end()) return urgent;
    const Seconds left = queue.due - now();
    if (left <= Seconds::zero()) break;
    // A debt can be longer than the clock can count.
    hurrying_.wait_for(lock, std::min<Seconds>(left, std::chrono::hours(1)));
  }
  return queue.entries.begin();
}

void Scheduler::run_next(Queue& queue) {
  std::unique_lock lock(mutex_);
  const auto entry = next(queue, lock);
  Job& job = *entry->job;
  queue.due = std::max(queue.due, now() - kBurst);
  lock.unlock();
  const auto failure = with_wiped_stack([&] { return job.run(); });
  lock.lock();
  if (queue.rate > 0) queue.due += Seconds(static_cast<double>(job.account().bytes) / queue.rate);
  if (entry->kind == Kind::save && !failure_) failure_ = failure;
  pending_.erase(entry->number);
  pending_saves_.erase(entry->number);
  queue.entries.erase(entry);
  ended_.notify_all();
}

std::int64_t Scheduler::submitted() {
  const std::scoped_lock lock(mutex_);
  return submitted_;
}

void Scheduler::hurry() {
  const std::scoped_lock lock(mutex_);
  hurried_ = submitted_;
  hurrying_.notify_all();
}

void Scheduler::finish_all(const char* operation) { finish(operation, hurried_, pending_); }

void Scheduler::finish_saves(const char* operation) {
  finish(operation, hurried_saves_, pending_saves_);
}

void Scheduler::finish(const char* operation, std::int64_t& hurried,
                       const std::set<std::int64_t>& pending) {
  std::unique_lock lock(mutex_);
  const std::int64_t newest = hurried = submitted_;
  hurrying_.notify_all();
  if (!wait_interruptibly(ended_, lock, timeout_,
                          [&] { return pending.empty() || *pending.begin() > newest; })) {
    throw Error(concat(operation, ": transfers did not end in ", timeout_.count(), " s"));
  }
}

void Scheduler::abort(const std::string& cause, bool with_saves) {
  const std::scoped_lock lock(mutex_);
  const auto abort_queue = [&](const Queue& queue) {
    for (const Entry& entry : queue.entries) {
      if (with_saves || entry.kind != Kind::save) entry.job->abort(cause);
    }
  };
  for (const auto& [size, queue] : by_size_) abort_queue(queue);
  for (const auto& [tenant, queue] : by_tenant_) abort_queue(queue);
}

std::exception_ptr Scheduler::take_failure() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(failure_, nullptr);
}

}  // namespace tokenferry::kv
