#include "core/task_queue.hpp"

#include <iterator>
#include <utility>

#include "core/interrupt.hpp"

namespace tokenferry {

TaskQueue::TaskQueue(int threads) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { work(); });
}

TaskQueue::~TaskQueue() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  posted_.notify_all();
}

std::int64_t TaskQueue::submit(Task task) {
  const std::scoped_lock lock(mutex_);
  queue_.push_back(std::move(task));
  posted_.notify_one();
  return started_ + std::ssize(queue_);
}

std::int64_t TaskQueue::newest() {
  const std::scoped_lock lock(mutex_);
  return started_ + std::ssize(queue_);
}

bool TaskQueue::done(std::int64_t number, Seconds patience) {
  std::unique_lock lock(mutex_);
  return wait_interruptibly(ended_, lock, patience, [&] {
    return started_ >= number && (running_.empty() || *running_.begin() > number);
  });
}

void TaskQueue::work() {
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
