#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <thread>

#include "stand_in/block.hpp"
#include "stand_in/stand_in.hpp"

// The GPUs of this process: their streams, and the order in which queued work runs.
namespace tokenferry::stand_in {

using Clock = std::chrono::steady_clock;

/// Serves threads in turn, so that one which runs a waiting kernel cannot keep out the one that
/// would queue what the kernel waits for.
class FairMutex {
 public:
  void lock() {
    const unsigned mine = next_++;
    for (unsigned now = serving_; now != mine; now = serving_) serving_.wait(now);
  }
  void unlock() {
    ++serving_;
    serving_.notify_all();
  }

 private:
  std::atomic<unsigned> next_ = 0;
  std::atomic<unsigned> serving_ = 0;
};

using Lock = std::unique_lock<FairMutex>;

struct Queue;

/// A point in a stream.
struct Mark {
  std::shared_ptr<Queue> queue;
  std::int64_t length = 0;

  [[nodiscard]] bool reached() const;
};

/// Does the next part of some work. A copy of one that has not started does all of it again.
using Work = std::function<Progress()>;

struct Capture {
  std::uint64_t id;
  std::vector<Work> graph{};  ///< In the order of capture, which is one that CUDA may choose.
  bool spoilt = false;
};

struct Queue {
  struct Step {
    Work work;
    Mark after;
    Clock::time_point queued = Clock::now();
  };

  int gpu = 0;
  std::deque<Step> steps{};
  std::int64_t finished = 0;
  std::shared_ptr<Capture> capture{};
  /// The pieces of captured work, by their index in the graph, that this stream comes after.
  std::set<std::size_t> behind{};
};

struct Kernel {
  std::string_view module;
  std::string mangled;
  std::optional<Program> program{};
  std::set<int> loaded_on{};
  bool executed = false;

  [[nodiscard]] std::string name() const;
};

struct GpuState {
  bool stalled = false;
  bool occupied = false;
  bool on_demand = false;
  bool peer_access = true;
  int copies_to_failure = 0;
  std::int64_t memory_limit = std::int64_t{1} << 34;
  bool faulted = false;  ///< As on a real GPU, all later work fails.
  Counts counts;
};

/// Every use is under `mutex`.
class Machine {
 public:
  static Machine& get();

  FairMutex mutex;
  Memory memory;
  std::array<GpuState, kDevices> gpus;
  std::map<const void*, Kernel> kernels;
  std::vector<std::shared_ptr<Capture>> captures;
  std::vector<std::string> faults;

  /// Runs what is left and restores the settings, for the next test.
  void reset(Lock& lock);
  Random& random() { return random_; }

  cudaStream_t create_stream(int gpu);
  void destroy_stream(cudaStream_t stream) { streams_.erase(stream); }
  /// Null stands for the default stream of `gpu`.
  std::shared_ptr<Queue> queue(cudaStream_t stream, int gpu);
  static Mark end(const std::shared_ptr<Queue>& queue);
  void enqueue(const std::shared_ptr<Queue>& queue, Work work, Mark after = {});
  Work launch(Kernel& kernel, const GridState& grid);
  void end_capture(const std::shared_ptr<Capture>& capture);

  /// Runs work towards `mark` for a moment, and says whether it is reached.
  bool drive(const Mark& mark);
  /// Until `mark` is reached, on a stalled GPU too. Throws a Fault if that seems to be never.
  void finish(Lock& lock, const Mark& mark);
  void finish_gpu(Lock& lock, int gpu);

 private:
  Machine();
  Progress advance(Queue& queue);
  bool advance_any(const std::function<bool(const Queue&)>& may);
  void run_overdue();

  Random random_;  // NOLINT(bugprone-random-generator-seed): each test seeds it.
  std::array<std::shared_ptr<Queue>, kDevices> defaults_;
  std::map<cudaStream_t, std::shared_ptr<Queue>> streams_;
  std::list<std::shared_ptr<Queue>> busy_;
  std::array<std::shared_ptr<int>, kDevices> slots_;  // Each resident block holds a copy.
};

/// Work that needs no second turn.
template <class Body>
Work once(Body body) {
  return [body = std::move(body)] {
    body();
    return Progress::done;
  };
}

}  // namespace tokenferry::stand_in
