#include "kv/lane.hpp"

#include <utility>

#include "core/check.hpp"

namespace tokenferry::kv {

Lane::Lane() : thread_([this] { work(); }) {}

Lane::~Lane() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Lane::submit(std::shared_ptr<Job> job) {
  const std::scoped_lock lock(mutex_);
  queue_.push_back(std::move(job));
  ++submitted_;
  changed_.notify_all();
}

std::exception_ptr Lane::drain(const char* operation, Seconds timeout) {
  std::unique_lock lock(mutex_);
  const std::int64_t goal = submitted_;
  if (!changed_.wait_until(lock, Deadline(timeout).end(), [&] { return finished_ >= goal; })) {
    throw Error(concat(operation, ": transfers did not end in ", timeout.count(), " s"));
  }
  return std::exchange(failure_, nullptr);
}

void Lane::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    auto job = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    const auto failure = job->run();
    job.reset();
    lock.lock();
    if (!failure_) failure_ = failure;
    ++finished_;
    changed_.notify_all();
  }
}

}  // namespace tokenferry::kv
