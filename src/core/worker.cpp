#include "core/worker.hpp"

#include <utility>

namespace tokenferry {
namespace {

thread_local bool is_worker = false;

}  // namespace

Worker::~Worker() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

bool Worker::inside() { return is_worker; }

std::int64_t Worker::submit(Task task, bool soon) {
  const std::scoped_lock lock(mutex_);
  if (soon && finished_ == submitted_) {
    task();
    ++finished_;
  } else {
    if (!thread_.joinable()) thread_ = std::thread([this] { work(); });
    queue_.push_back(std::move(task));
    changed_.notify_all();
  }
  return ++submitted_;
}

bool Worker::done(std::int64_t number, Seconds patience) {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, patience, [&] { return finished_ >= number; });
}

void Worker::work() {
  is_worker = true;
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    const Task task = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    task();
    lock.lock();
    ++finished_;
    changed_.notify_all();
  }
}

}  // namespace tokenferry
