#include "kv/client/job.hpp"

#include <algorithm>
#include <iterator>
#include <thread>
#include <utility>

#include "core/check.hpp"
#include "core/interrupt.hpp"

namespace tokenferry::kv {

void refuse_capture(const char* operation, device::Backend& backend, Stream stream) {
  if (backend.capture(stream) == 0) return;
  refuse(operation, "the stream must not be capturing a graph, since a replay would not repeat ",
         "the transfer; call this before or after the capture");
}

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
  if (!body) return failure_;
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
  failure_ = aborted_ ? aborted_ : failure;
  unsound_ = unsound && !aborted_;
  done_ = true;
  changed_.notify_all();
  return failure_;
}

bool Job::move(SharedMover& shared, const Pass& pass, bool last) {
  const auto& items = pass.items;
  const auto layer_of = [&](std::size_t item) {
    return items[item].batch->store_layer(items[item].layer);
  };
  const auto await_item = [&](const Pass::Item& item) {
    return await_from_body(
        [&](Seconds patience) { return item.batch->arrived(item.layer, patience); });
  };
  const auto require_pages = [&](std::size_t item) {
    if (!pages_in_place || pages_in_place(layer_of(item))) return;
    throw Error(concat(account_.name, ": a page tensor got new memory before the transfer had ",
                       "ended; wait for it first"));
  };
  // A sliced job waits for its data first, so that it never holds the mover while a tier reads.
  if (sliced && !std::ranges::all_of(items, await_item)) return false;
  const FairLock::Request turn(shared.lock);
  const auto granted = [&](Seconds patience) { return turn.granted(patience); };
  if (!await_from_body(granted, "another")) return false;
  Mover& mover = *shared.mover;
  std::exception_ptr failure;
  std::size_t item = 0;
  try {
    mover.begin(pass, ready_);
    if (sliced || std::ranges::none_of(pass.batches, &RecordBatch::arriving))
      mover.allow_read_ahead();
    for (device::Event moved; item < items.size(); ++item) {
      if (!await_item(items[item])) break;
      require_pages(item);
      const std::size_t layer = layer_of(item);
      if (item == 0 || layer != layer_of(item - 1)) moved = new_layer_end(layer);
      mover.move(item, moved, cancelled_);
      if (cancelled_) break;
      if (!last || (item + 1 < items.size() && layer == layer_of(item + 1))) continue;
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
  std::vector<std::size_t> layers(pass.batches.size());
  for (std::size_t moved = 0; moved < item; ++moved) {
    require_pages(
        moved);  // So that a save keeps nothing of memory that was freed while it was read.
    ++layers[items[moved].batch_number];
  }
  for (std::size_t i = 0; i < layers.size(); ++i) pass.batches[i].add_to(account_, layers[i]);
  return item == items.size();
}

device::Event Job::new_layer_end(std::size_t layer) {
  auto end = backend_->make_event();
  // A pass may follow the last, to zero the pages of a read whose server has gone.
  if (std::cmp_greater_equal(layer, queued_layers_)) layer_ends_[layer] = end;
  return end;
}

bool Job::await_from_body(const std::function<bool(Seconds)>& reached, const char* awaited) {
  const Deadline deadline(timeout_);
  while (!reached(std::chrono::milliseconds(2))) {
    if (cancelled_) return false;
    if (deadline.passed())
      throw Error(concat("a transfer waited ", timeout_.count(), " s for ", awaited));
  }
  return true;
}

void Job::mark_all_layers_queued() {
  const std::scoped_lock lock(mutex_);
  queued_layers_ = std::ssize(layer_ends_);
  changed_.notify_all();
}

void Job::wait_layer(std::int64_t layer, Stream stream) {
  require_range("wait_layer", "the layer", layer, 0, std::ssize(layer_ends_) - 1);
  refuse_capture("wait_layer", *backend_, stream);
  const observe::Range range(account_.name, " wait");
  const bool observed = observe::on();
  const auto begin = observed ? observe::now(*backend_, stream) : observe::Moment();
  std::unique_lock lock(mutex_);
  await(lock, "wait_layer", [&] { return done_ || layer < queued_layers_; });
  // A failed check comes to light only at the end, so it is left to `wait` on every device.
  if (failure_ && !unsound_) std::rethrow_exception(failure_);
  if (layer >= queued_layers_)
    refuse("wait_layer", "the transfer was cancelled before layer ", layer);
  // A save has no event for a layer of which it had nothing to move.
  if (layer_ends_[layer]) backend_->wait(stream, layer_ends_[layer]);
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
  withdraw();
  await(lock, "cancel", [this] { return done_; });
  lock.unlock();
  // After a timeout the device may still be at work.
  for (const Deadline deadline(timeout_); !done();) {
    if (deadline.passed())
      throw Error(concat("cancel: the device did not finish its work in ", timeout_.count(), " s"));
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    InterruptScope::check();
  }
}

void Job::abort(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  if (done_ || cancelled_.exchange(true)) return;
  aborted_ = std::make_exception_ptr(Error(concat(account_.name, ": ", cause)));
  withdraw();
}

void Job::withdraw() {
  if (!body_) return;
  body_ = nullptr;
  promise_.reset();
  failure_ = aborted_;
  done_ = true;
  changed_.notify_all();
}

void Job::await(std::unique_lock<std::mutex>& lock, const char* operation,
                const std::function<bool()>& reached) {
  if (!wait_interruptibly(changed_, lock, timeout_, reached)) {
    throw Error(concat(operation, ": the transfer did not get there in ", timeout_.count(), " s"));
  }
}

}  // namespace tokenferry::kv
