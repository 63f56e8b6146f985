#include "core/worker.hpp"

#include <iterator>
#include <utility>

#include "core/interrupt.hpp"

namespace tokenferry {
namespace {

thread_local bool is_worker = false;

}  // namespace

Worker::~Worker() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

bool Worker::inside() { return is_worker; }

std::int64_t Worker::submit(Task task, bool soon) {
  std::unique_lock lock(mutex_);
  if (soon && queue_.empty() && running_.empty()) {
    task();
    return ++started_;
  }
  while (threads_.size() < thread_count_) threads_.emplace_back([this] { work(); });
  queue_.push_back(std::move(task));
  const std::int64_t number = started_ + std::ssize(queue_);
  lock.unlock();  // Or the thread would wake only to wait for it.
  posted_.notify_one();
  return number;
}

std::int64_t Worker::newest() {
  const std::scoped_lock lock(mutex_);
  return started_ + std::ssize(queue_);
}

bool Worker::done(std::int64_t number, Seconds patience) {
  std::unique_lock lock(mutex_);
  return wait_interruptibly(ended_, lock, patience, [&] {
    return started_ >= number && (running_.empty() || *running_.begin() > number);
  });
}

void Worker::work() {
  is_worker = true;
  std::unique_lock lock(mutex_);
  while (true) {
    posted_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    Task task = std::move(queue_.front());
    queue_.pop_front();
    const auto mine = running_.insert(++started_).first;
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
    running_.erase(mine);
    ended_.notify_all();
  }
}

}  // namespace tokenferry
