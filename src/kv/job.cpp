#include "kv/job.hpp"

#include <iterator>
#include <utility>

#include "core/check.hpp"

namespace tokenferry::kv {

Job::Job(std::shared_ptr<device::Backend> backend, std::size_t layers, Stream stream,
         Seconds timeout, observe::Transfer account, Body body)
    : backend_(std::move(backend)),
      timeout_(timeout),
      account_(std::move(account)),
      ready_(backend_->make_event()),
      end_(backend_->make_event()),
      layer_ends_(layers),
      body_(std::move(body)) {
  if (observe::on()) account_.ready = observe::now(*backend_, stream);
  backend_->record(ready_, stream);
}

std::exception_ptr Job::run() {
  std::unique_lock lock(mutex_);
  Body body = std::exchange(body_, nullptr);
  if (!body) return nullptr;
  lock.unlock();
  std::exception_ptr failure;
  bool unsound = false;
  account_.begun = observe::Clock::now();
  try {
    const observe::Range range(account_.name, "");
    body(*this);
  } catch (const IntegrityError&) {
    if (account_.error == nullptr) observe::post_refusal(account_.name, &account_.tenant);
    failure = std::current_exception();
    unsound = true;
  } catch (...) {
    failure = std::current_exception();
  }
  body = nullptr;
  if (observe::on()) {
    account_.ended = observe::Clock::now();
    if (failure && account_.error == nullptr) account_.error = unsound ? "integrity" : "failed";
    if (!failure && cancelled_) account_.error = "cancelled";
    observe::post({account_, backend_});
  }
  lock.lock();
  promise_.reset();
  failure_ = failure;
  unsound_ = unsound;
  done_ = true;
  changed_.notify_all();
  return failure;
}

bool Job::move(Mover& mover, Shipment& shipment, const Pass& pass) {
  std::exception_ptr failure;
  std::size_t layer = 0;
  try {
    mover.begin(shipment, ready_);
    if (!pass.arrived) mover.allow_read_ahead();
    for (; layer < layer_ends_.size(); ++layer) {
      const auto arrived = [&](Seconds patience) { return pass.arrived(layer, patience); };
      if (pass.arrived && !await_from_body(arrived)) break;
      layer_ends_[layer] = backend_->make_event();
      mover.move(layer, layer_ends_[layer], cancelled_);
      if (cancelled_) break;
      if (!pass.last) continue;
      const std::scoped_lock lock(mutex_);
      ++queued_layers_;
      changed_.notify_all();
    }
  } catch (...) {
    failure = std::current_exception();
  }
  // Also after a failure: the device must leave the pages and the pool before either is reused.
  mover.end(end_);
  backend_->finish(end_, timeout_);
  if (failure) std::rethrow_exception(failure);
  mover.collect();
  shipment.add_to(account_, layer);
  return layer == layer_ends_.size();
}

bool Job::await_from_body(const std::function<bool(Seconds)>& reached) {
  const Deadline deadline(timeout_);
  while (!reached(std::chrono::milliseconds(2))) {
    if (cancelled_) return false;
    if (deadline.passed())
      throw Error(concat("a transfer waited ", timeout_.count(), " s for a lower tier"));
  }
  return true;
}

void Job::pass_all_layers() {
  const std::scoped_lock lock(mutex_);
  queued_layers_ = std::ssize(layer_ends_);
  changed_.notify_all();
}

bool Job::ended(Seconds patience) {
  std::unique_lock lock(mutex_);
  return changed_.wait_until(lock, Deadline(patience).end(), [this] { return done_; });
}

void Job::wait_layer(std::int64_t layer, Stream stream) {
  require_range("wait_layer", "the layer", layer, 0, std::ssize(layer_ends_) - 1);
  const observe::Range range(account_.name, " wait");
  const bool observed = observe::on();
  const auto begin = observed ? observe::now(*backend_, stream) : observe::Moment();
  std::unique_lock lock(mutex_);
  await(lock, "wait_layer", [&] { return done_ || layer < queued_layers_; });
  // A failed check comes to light only at the end, so it is left to `wait` on every device.
  if (failure_ && !unsound_) std::rethrow_exception(failure_);
  if (layer >= queued_layers_)
    refuse("wait_layer", "the transfer was cancelled before layer ", layer);
  backend_->wait(stream, layer_ends_[layer]);
  if (observed)
    observe::post(
        {observe::Wait{account_.name, {begin, observe::now(*backend_, stream)}}, backend_});
}

void Job::wait() {
  std::unique_lock lock(mutex_);
  if (!done_) {
    const observe::Range range(account_.name, " wait");
    const auto begin = observe::Clock::now();
    await(lock, "wait", [this] { return done_; });
    if (observe::on())
      observe::post({observe::Wait{account_.name, {{begin}, {observe::Clock::now()}}}});
  }
  if (failure_) std::rethrow_exception(failure_);
}

bool Job::done() {
  const std::scoped_lock lock(mutex_);
  return done_ && (!failure_ || backend_->passed(end_));  // The failure may be a timeout.
}

void Job::cancel() {
  cancelled_ = true;
  std::unique_lock lock(mutex_);
  if (body_) {
    body_ = nullptr;
    promise_.reset();
    done_ = true;
    changed_.notify_all();
  }
  await(lock, "cancel", [this] { return done_; });
  if (!failure_) return;
  lock.unlock();
  backend_->finish(end_, timeout_);
}

void Job::await(std::unique_lock<std::mutex>& lock, const char* operation,
                const std::function<bool()>& reached) {
  if (!changed_.wait_until(lock, Deadline(timeout_).end(), reached)) {
    throw Error(concat(operation, ": the transfer did not get there in ", timeout_.count(), " s"));
  }
}

}  // namespace tokenferry::kv
