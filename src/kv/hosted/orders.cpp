#include "kv/hosted/orders.hpp"

#include <utility>

namespace tokenferry::kv::hosted {
namespace {

Answer closed() { return {.failure = "the store is closed"}; }

}  // namespace

Orders::Receipt Orders::post(Order order) {
  auto receipt = std::make_shared<Posted>(Posted{std::move(order)});
  const std::scoped_lock lock(mutex_);
  if (closed_) {
    receipt->answer = closed();
  } else {
    waiting_.push_back(receipt);
    posted_.notify_one();
  }
  return receipt;
}

bool Orders::answered(const Receipt& receipt, Seconds patience) {
  std::unique_lock lock(mutex_);
  const auto& answer = receipt->answer;
  if (patience > Seconds::zero())
    answered_.wait_until(lock, Deadline(patience).end(), [&] { return answer.has_value(); });
  if (answer && answer->failure) throw Error(*answer->failure);
  return answer.has_value();
}

Answer Orders::run(Order order, Seconds timeout) {
  const Receipt receipt = post(std::move(order));
  answered(receipt, timeout);
  const std::scoped_lock lock(mutex_);
  if (const auto& answer = receipt->answer; answer && !answer->failure) return *answer;
  std::erase(waiting_, receipt);
  throw Error(concat("the device did not finish its work in ", timeout.count(), " s"));
}

const Order* Orders::next() {
  std::unique_lock lock(mutex_);
  posted_.wait(lock, [this] { return closed_ || !waiting_.empty(); });
  if (closed_) return nullptr;
  taken_ = std::move(waiting_.front());
  waiting_.pop_front();
  return &taken_->order;
}

void Orders::answer(Answer answer) {
  const std::scoped_lock lock(mutex_);
  if (!taken_) refuse("answer", "no order has been taken");
  std::exchange(taken_, nullptr)->answer = std::move(answer);
  answered_.notify_all();
}

void Orders::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  for (const Receipt& receipt : std::exchange(waiting_, {})) receipt->answer = closed();
  posted_.notify_all();
  answered_.notify_all();
}

}  // namespace tokenferry::kv::hosted
