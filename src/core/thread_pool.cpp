#include "core/thread_pool.hpp"

#include <algorithm>
#include <utility>

namespace tokenferry {
namespace {

constexpr std::int64_t kRangeBytes = std::int64_t{512} << 10;

}  // namespace

ThreadPool::~ThreadPool() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_all();
  for (auto& helper : helpers_) helper.join();
}

void ThreadPool::for_ranges(std::int64_t count, std::int64_t item_bytes, const Body& body) {
  const auto step = std::max<std::int64_t>(1, kRangeBytes / std::max<std::int64_t>(1, item_bytes));
  std::unique_lock caller(caller_, std::defer_lock);
  if (threads_ == 1 || count <= step || !caller.try_lock()) {
    body(0, count);
    return;
  }
  while (std::cmp_less(helpers_.size() + 1, threads_)) helpers_.emplace_back([this] { help(); });

  std::unique_lock lock(mutex_);
  body_ = &body;
  count_ = count;
  step_ = step;
  next_ = 0;
  lock.unlock();
  posted_.notify_all();
  take_ranges();
  lock.lock();
  idle_.wait(lock, [this] { return helping_ == 0; });
  body_ = nullptr;
}

void ThreadPool::help() {
  std::unique_lock lock(mutex_);
  while (true) {
    posted_.wait(lock, [this] { return stopping_ || (body_ != nullptr && next_ < count_); });
    if (stopping_) return;
    ++helping_;
    lock.unlock();
    take_ranges();
    lock.lock();
    if (--helping_ == 0) idle_.notify_one();
  }
}

void ThreadPool::take_ranges() {
  for (auto begin = next_.fetch_add(step_); begin < count_; begin = next_.fetch_add(step_)) {
    (*body_)(begin, std::min(count_, begin + step_));
  }
}

}  // namespace tokenferry
