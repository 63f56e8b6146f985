#include "stand_in/machine.hpp"

#include <cxxabi.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/check.hpp"

namespace tokenferry::stand_in {
namespace {

using namespace std::chrono_literals;

constexpr int kResidentBlocks = 2 * kMultiprocessors;
constexpr auto kOverdue = 20ms;
constexpr auto kNever = 60s;

/// A launch as it runs. Its blocks start in a random order, as there is room for them.
struct Running {
  struct Resident {
    std::unique_ptr<Block> block;
    std::shared_ptr<int> slot;
  };

  GridState grid;
  std::vector<unsigned> waiting;
  std::vector<Resident> resident{};

  Progress step(Random& random) {
    std::ranges::shuffle(resident, random);
    for (auto one = resident.begin(); one != resident.end(); ++one) {
      const Progress progress = one->block->step(random);
      if (progress == Progress::blocked) continue;
      if (progress == Progress::done) resident.erase(one);
      return resident.empty() && waiting.empty() ? Progress::done : Progress::advanced;
    }
    return Progress::blocked;
  }
};

}  // namespace

bool Mark::reached() const { return !queue || queue->finished >= length; }

std::string Kernel::name() const {
  const std::unique_ptr<char, decltype(&free)> text(
      abi::__cxa_demangle(mangled.c_str(), nullptr, nullptr, nullptr), free);
  const std::string whole = text ? text.get() : mangled;
  const std::size_t first = whole.starts_with("void ") ? 5 : 0;
  std::size_t end = whole.size();
  for (int depth = 0; whole.back() == ')' && (end == whole.size() || depth > 0);) {
    --end;
    depth += static_cast<int>(whole[end] == ')') - static_cast<int>(whole[end] == '(');
  }
  return whole.substr(first, end - first);
}

Machine& Machine::get() {
  static auto* const machine = new Machine();  // Its thread runs until the process ends.
  return *machine;
}

Machine::Machine() {
  for (int gpu = 0; gpu < kDevices; ++gpu) {
    defaults_[gpu] = std::make_shared<Queue>(Queue{gpu});
    slots_[gpu] = std::make_shared<int>();
  }
}

void Machine::reset(Lock& lock) {
  for (GpuState& gpu : gpus) gpu.occupied = false;
  for (int gpu = 0; gpu < kDevices; ++gpu) finish_gpu(lock, gpu);
  gpus = {};
  memory.peers.clear();
}

cudaStream_t Machine::create_stream(int gpu) {
  auto queue = std::make_shared<Queue>(Queue{gpu});
  auto* const stream = reinterpret_cast<cudaStream_t>(queue.get());
  streams_[stream] = std::move(queue);
  return stream;
}

std::shared_ptr<Queue> Machine::queue(cudaStream_t stream, int gpu) {
  if (stream == nullptr) return defaults_[gpu];
  if (!streams_.contains(stream)) throw Fault("a stream that does not exist");
  return streams_.at(stream);
}

Mark Machine::end(const std::shared_ptr<Queue>& queue) {
  return {queue, queue->finished + std::ssize(queue->steps)};
}

void Machine::enqueue(const std::shared_ptr<Queue>& queue, Work work, Mark after) {
  if (queue->capture) {
    queue->behind.insert(queue->capture->graph.size());
    queue->capture->graph.push_back(std::move(work));
    return;
  }
  static std::once_flag started;
  std::call_once(started, [this] { std::thread([this] { run_overdue(); }).detach(); });
  if (queue->steps.empty()) busy_.push_back(queue);
  queue->steps.push_back({std::move(work), std::move(after)});
}

void Machine::end_capture(const std::shared_ptr<Capture>& capture) {
  std::erase(captures, capture);
  for (const auto& [handle, queue] : streams_) {
    if (queue->capture != capture) continue;
    queue->capture = nullptr;
    queue->behind.clear();
  }
}

Work Machine::launch(Kernel& kernel, const GridState& grid) {
  return [this, &kernel, grid, running = std::shared_ptr<Running>()]() mutable {
    GpuState& gpu = gpus[grid.device];
    if (!running) {
      running = std::make_shared<Running>(Running{grid, std::vector<unsigned>(grid.blocks)});
      std::iota(running->waiting.begin(), running->waiting.end(), 0);
      std::ranges::shuffle(running->waiting, random_);
    }
    const std::shared_ptr<int>& slots = slots_[grid.device];
    const bool starts =
        !gpu.occupied && !running->waiting.empty() && slots.use_count() <= kResidentBlocks;
    if (starts) {
      running->resident.push_back(
          {std::make_unique<Block>(running->grid, running->waiting.back()), slots});
      running->waiting.pop_back();
    }
    Progress progress = Progress::done;
    try {
      progress = running->step(random_);
    } catch (const Fault& fault) {
      throw Fault(concat(kernel.name(), ": ", fault.what()));
    }
    gpu.counts.early_host_reads += std::exchange(running->grid.early_host_reads, 0);
    if (progress == Progress::done) {
      kernel.executed = true;
      gpu.counts.launches.push_back({kernel.name(), grid.blocks, running->grid.warp_instructions});
    }
    return starts && progress == Progress::blocked ? Progress::advanced : progress;
  };
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as there are streams.
Progress Machine::advance(Queue& queue) {
  GpuState& gpu = gpus[queue.gpu];
  if (gpu.stalled) return Progress::blocked;
  const Queue::Step& step = queue.steps.front();
  if (!step.after.reached()) return advance(*step.after.queue);
  Progress progress = Progress::done;
  try {
    if (step.work && !gpu.faulted) progress = step.work();
  } catch (const Fault& fault) {
    faults.emplace_back(fault.what());
    gpu.faulted = true;
  }
  if (progress != Progress::done) return progress;
  queue.steps.pop_front();
  ++queue.finished;
  if (queue.steps.empty()) busy_.remove_if([&](const auto& one) { return one.get() == &queue; });
  return Progress::advanced;
}

bool Machine::advance_any(const std::function<bool(const Queue&)>& may) {
  std::vector<std::shared_ptr<Queue>> queues(busy_.begin(), busy_.end());
  std::ranges::shuffle(queues, random_);
  return std::ranges::any_of(queues, [&](const auto& queue) {
    return !queue->steps.empty() && may(*queue) && advance(*queue) != Progress::blocked;
  });
}

bool Machine::drive(const Mark& mark) {
  for (int turn = 0; turn < 256 && !mark.reached(); ++turn) {
    if (gpus[mark.queue->gpu].stalled) break;
    if (random_() % 32 == 0) {
      advance_any([this](const Queue& queue) { return !gpus[queue.gpu].on_demand; });
    } else if (advance(*mark.queue) == Progress::blocked &&
               !advance_any([](const Queue&) { return true; })) {
      break;
    }
  }
  return mark.reached();
}

void Machine::finish(Lock& lock, const Mark& mark) {
  const auto start = Clock::now();
  while (!mark.reached()) {
    bool& stalled = gpus[mark.queue->gpu].stalled;
    const bool was = std::exchange(stalled, false);
    const bool reached = drive(mark);
    stalled = was;
    if (reached) return;
    if (Clock::now() - start > kNever) {
      gpus[mark.queue->gpu].faulted = true;
      throw Fault("the host waits for work that never ends");
    }
    lock.unlock();
    std::this_thread::yield();
    lock.lock();
  }
}

void Machine::finish_gpu(Lock& lock, int gpu) {
  std::vector<Mark> ends;
  for (const auto& queue : busy_) {
    if (queue->gpu == gpu) ends.push_back(end(queue));
  }
  for (const Mark& mark : ends) finish(lock, mark);
}

void Machine::run_overdue() {
  while (true) {
    std::unique_lock lock(mutex);
    const auto due = Clock::now() - kOverdue;
    const bool advanced = advance_any([&](const Queue& queue) {
      return !gpus[queue.gpu].on_demand && queue.steps.front().queued < due;
    });
    const bool idle = busy_.empty();
    lock.unlock();
    if (advanced) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(idle ? 5000us : 200us);
    }
  }
}

}  // namespace tokenferry::stand_in
