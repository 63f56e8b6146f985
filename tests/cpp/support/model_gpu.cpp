#include "support/model_gpu.hpp"

#include <algorithm>
#include <deque>
#include <list>
#include <mutex>
#include <utility>

#include "fabric/flags.hpp"

namespace tokenferry::testing {
namespace {

struct Queue;

/// A place in a queue.
struct Mark {
  Queue* queue = nullptr;
  std::int64_t length = 0;
};

struct Stamp {
  Mark mark;  // First, so that a stamp is an event.
  Deadline::Clock::time_point time;
};

struct Step {
  ModelGpu::Work work;
  Mark after{};
};

struct Queue {
  const void* gpu;
  const bool* stalled;
  std::deque<Step> steps{};
  std::int64_t finished = 0;
  bool running = false;
  std::uint64_t capture = 0;
  ModelGpu::Graph captured{};

  Mark end() { return {this, finished + std::ssize(steps)}; }
};

/// All GPUs' queues, since one may drive another's.
struct World {
  std::mutex mutex;
  std::list<Queue> queues;
  std::uint64_t captures = 0;

  // NOLINTBEGIN(misc-no-recursion): as deep as there are queues.
  bool reach(Mark mark) {
    Queue* queue = mark.queue;
    if (queue == nullptr || queue->finished >= mark.length) return true;
    if (*queue->stalled || std::exchange(queue->running, true)) return false;
    while (queue->finished < mark.length && free(queue->steps.front())) {
      if (const auto& run = queue->steps.front().work.run) run();
      queue->steps.pop_front();
      ++queue->finished;
    }
    queue->running = false;
    return queue->finished >= mark.length;
  }

  bool free(const Step& step) {
    if (!step.work.lacks) return reach(step.after);
    while (const auto* flag = step.work.lacks()) {
      if (!raise(flag)) return false;
    }
    return true;
  }

  /// Runs a queue just as far as the next signal of `flag`.
  bool raise(const std::uint32_t* flag) {
    for (Queue& queue : queues) {
      const auto step =
          std::ranges::find(queue.steps, flag, [](const Step& one) { return one.work.raises; });
      if (step == queue.steps.end()) continue;
      if (reach({&queue, queue.finished + (step - queue.steps.begin()) + 1})) return true;
    }
    return false;
  }
  // NOLINTEND(misc-no-recursion)
};

World world;

}  // namespace

struct ModelGpu::State {
  bool peer_access = true;
  bool stalled = false;
  int copies_to_failure = 0;
  Stream first;  // Stands for the default stream.
  std::list<std::pair<std::weak_ptr<std::byte>, std::int64_t>> pins;
  std::shared_ptr<device::Backend> host = device::open_cpu();

  [[nodiscard]] Queue& queue(Stream stream) const {
    return *static_cast<Queue*>(stream.handle == nullptr ? first.handle : stream.handle);
  }

  void check_within_a_pin(const void* address, std::int64_t bytes) const {
    const auto* start = static_cast<const std::byte*>(address);
    for (const auto& [pin, size] : pins) {
      const auto first = pin.lock();
      if (first && start >= first.get() && start < first.get() + size &&
          start + bytes > first.get() + size) {
        throw Error("a copy spans two pins");
      }
    }
  }
};

ModelGpu::ModelGpu(bool peer_access) : state_(std::make_unique<State>()) {
  state_->peer_access = peer_access;
  state_->first = {ModelGpu::make_stream().get()};
}

ModelGpu::~ModelGpu() {
  const std::scoped_lock lock(world.mutex);
  world.queues.remove_if([this](const Queue& queue) { return queue.gpu == this; });
}

void ModelGpu::enqueue(Stream stream, Work work) {
  const std::scoped_lock lock(world.mutex);
  Queue& queue = state_->queue(stream);
  queue.capture != 0 ? queue.captured.push_back(std::move(work))
                     : queue.steps.push_back({std::move(work)});
}

ModelGpu::Graph ModelGpu::make_graph(Stream stream, const std::function<void()>& body) {
  std::unique_lock lock(world.mutex);
  Queue& queue = state_->queue(stream);
  queue.capture = ++world.captures;
  lock.unlock();
  body();
  lock.lock();
  queue.capture = 0;
  return std::exchange(queue.captured, {});
}

std::uint64_t ModelGpu::capture(Stream stream) {
  const std::scoped_lock lock(world.mutex);
  return state_->queue(stream).capture;
}

void ModelGpu::synchronize(Stream stream) {
  {
    const std::scoped_lock lock(world.mutex);
    const bool stalled = std::exchange(state_->stalled, false);
    const bool done = world.reach(state_->queue(stream).end());
    state_->stalled = stalled;
    if (done) return;
  }
  finish(stream, Seconds(120));
}

void ModelGpu::finish_all() {
  std::vector<Stream> streams;
  {
    const std::scoped_lock lock(world.mutex);
    for (Queue& queue : world.queues) {
      if (queue.gpu == this) streams.push_back({&queue});
    }
  }
  for (const Stream stream : streams) synchronize(stream);
}

void ModelGpu::signal(std::uint32_t* flag, std::uint32_t value, Stream stream) {
  enqueue(stream, Work{[flag, value] { fabric::publish(*flag, value); }, flag});
}

void ModelGpu::await(const std::uint32_t* flag, std::uint32_t value, Stream stream) {
  const auto lacks = [=] {
    return fabric::reached(fabric::observe(*flag), value) ? nullptr : flag;
  };
  enqueue(stream, Work{nullptr, nullptr, lacks});
}

void ModelGpu::fail_copy(int count) {
  const std::scoped_lock lock(world.mutex);
  state_->copies_to_failure = count;
}

void ModelGpu::stall(bool stalled) {
  const std::scoped_lock lock(world.mutex);
  state_->stalled = stalled;
}

device::Memory ModelGpu::allocate(std::int64_t bytes) {
  auto memory = state_->host->allocate(bytes);
  // Most of a window of 2 MiB is never used, and touching it is slow under a sanitizer.
  std::memset(memory.get(), 0x7b, bytes == 2 << 20 ? 64 << 10 : bytes);
  return memory;
}

device::Memory ModelGpu::pin(std::byte* host, std::int64_t bytes) {
  const std::scoped_lock lock(world.mutex);
  device::Memory pinned(host, [](std::byte*) {});
  state_->pins.emplace_front(pinned, bytes);
  return pinned;
}

device::OwnedStream ModelGpu::make_stream() {
  const std::scoped_lock lock(world.mutex);
  return {&world.queues.emplace_back(Queue{this, &state_->stalled}), [](Queue*) {}};
}

device::Event ModelGpu::make_event() { return std::make_shared<Mark>(); }

void ModelGpu::record(const device::Event& event, Stream stream) {
  const std::scoped_lock lock(world.mutex);
  *static_cast<Mark*>(event.get()) = state_->queue(stream).end();
}

void ModelGpu::wait(Stream stream, const device::Event& event) {
  const std::scoped_lock lock(world.mutex);
  state_->queue(stream).steps.push_back({{}, *static_cast<Mark*>(event.get())});
}

bool ModelGpu::passed(const device::Event& event) {
  const std::scoped_lock lock(world.mutex);
  return world.reach(*static_cast<Mark*>(event.get()));
}

device::Event ModelGpu::stamp(Stream stream) {
  const auto made = std::make_shared<Stamp>();
  enqueue(stream, [made] { made->time = Deadline::Clock::now(); });
  record(made, stream);
  return made;
}

Seconds ModelGpu::between(const device::Event& first, const device::Event& second) {
  const std::scoped_lock lock(world.mutex);
  return static_cast<Stamp*>(second.get())->time - static_cast<Stamp*>(first.get())->time;
}

void ModelGpu::copy(std::span<const device::Copy> copies, Stream stream) {
  const std::scoped_lock lock(world.mutex);
  if (--state_->copies_to_failure == 0) throw Error("the copy failed");
  for (const auto one : copies) {
    state_->check_within_a_pin(one.to, one.bytes);
    state_->check_within_a_pin(one.from, one.bytes);
    state_->queue(stream).steps.push_back({{[one] { std::memcpy(one.to, one.from, one.bytes); }}});
  }
}

device::IpcHandle ModelGpu::share(const device::Memory& /*memory*/) {
  if (!state_->peer_access) throw Error("no peer access");
  return {};
}

// Ranks that are threads share windows without handles.
device::Memory ModelGpu::open(const device::IpcHandle& /*handle*/) {
  throw Error("no other process");
}

}  // namespace tokenferry::testing
