#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "core/fair_lock.hpp"
#include "device/backend.hpp"
#include "kv/client/mover.hpp"
#include "observe/hooks.hpp"

namespace tokenferry::kv {

/// A mover that the jobs of several queues take turns with, a pass each.
struct SharedMover {
  std::unique_ptr<Mover> mover;
  FairLock lock;
};

/// A graph would hold none of a transfer's work, so its replays would read pages that nothing
/// fills.
void refuse_capture(const char* operation, device::Backend& backend, Stream stream);

/// Whether a layer's pages are still where the layout says. Jobs call it from their own threads.
using PageCheck = std::function<bool(std::size_t layer)>;

/// One save or load: what its caller waits on, and what the scheduler runs.
class Job {
 public:
  /// Whatever the body holds, such as a lease, is let go before the job counts as done.
  using Body = std::function<void(Job&)>;

  /// The job will start behind the work queued on `stream` so far. `account` says what it is.
  Job(std::shared_ptr<device::Backend> backend, std::size_t layers, Stream stream, Seconds timeout,
      observe::Transfer account, Body body);

  /// Runs the body unless the job was cancelled, and returns its failure.
  std::exception_ptr run();

  // The next three are for the body. Those that return a value return false if it was cancelled.
  /// Moves every item and waits for the device. The `last` pass has all layers, and finishes each.
  bool move(SharedMover& shared, const Pass& pass, bool last);
  /// Waits until `reached`, which may take the time that it is given.
  bool await_from_body(const std::function<bool(Seconds patience)>& reached,
                       const char* awaited = "a lower tier");
  /// Finishes the layers after passes of which none knew that it was the last.
  void mark_all_layers_queued();

  /// What it has moved. For the body, and for any thread once the job has ended.
  observe::Transfer& account() { return account_; }
  [[nodiscard]] const std::atomic<bool>& cancelled() const { return cancelled_; }
  /// For the body: passes once the device has done all that the job has queued.
  [[nodiscard]] const device::Event& device_end() const { return end_; }
  /// For the body, to hand on to the work that it leaves in the background.
  [[nodiscard]] const observe::Promise& promise() const { return promise_; }

  void wait_layer(std::int64_t layer, Stream stream);
  void wait();
  bool done();
  void cancel();
  /// Like `cancel`, but it does not wait, and a job that has not ended fails with `cause`.
  void abort(const std::string& cause);

  /// Whether it moves only a few chunks in each pass, to let other jobs have the mover in between.
  /// It is set before the job runs.
  bool sliced = false;
  /// If set, also before the job runs, the job fails rather than use pages that have been freed.
  PageCheck pages_in_place;

 private:
  /// The event that `wait_layer` will wait for, unless the layer is finished already.
  device::Event new_layer_end(std::size_t layer);
  /// Ends the job if it has not started. The caller holds the mutex.
  void withdraw();
  void await(std::unique_lock<std::mutex>& lock, const char* operation,
             const std::function<bool()>& reached);

  std::shared_ptr<device::Backend> backend_;
  Seconds timeout_;
  observe::Transfer account_;
  observe::Promise promise_ = observe::promise();
  device::Event ready_;
  device::Event end_;
  std::vector<device::Event> layer_ends_;
  std::atomic<bool> cancelled_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  Body body_;  // Empty once the job has started.
  std::int64_t queued_layers_ = 0;
  bool done_ = false;
  bool unsound_ = false;  // Whether the failure is an IntegrityError.
  std::exception_ptr failure_;
  std::exception_ptr aborted_;
};

// The two bodies. Each moves the steps that the cache gives it, until none is left.
/// Returns the number of chunks that the pool gained.
std::int64_t run_save(TransferContext context, Job& job, LeaseId write,
                      std::span<const SeriesPages> pages);
/// It has a read for each series. Throws IntegrityError if a chunk fails its check.
void run_load(TransferContext context, Job& job, std::span<const LeaseHandle> reads,
              std::span<const SeriesPages> pages);

}  // namespace tokenferry::kv
