#include "support/model_gpu.hpp"

#include <deque>
#include <list>
#include <mutex>
#include <utility>
#include <vector>

namespace tokenferry::testing {
namespace {

struct Queue {
  std::deque<std::function<void()>> work;
  std::int64_t finished = 0;
};

/// A place in a queue.
struct Mark {
  Queue* queue = nullptr;
  std::int64_t length = 0;

  void reach() const {
    while (queue != nullptr && queue->finished < length) {
      const auto next = std::move(queue->work.front());
      queue->work.pop_front();
      next();
      ++queue->finished;
    }
  }
};

}  // namespace

struct ModelGpu::State {
  bool peer_access = true;
  bool stalled = false;
  int copies_to_failure = 0;
  std::mutex mutex;
  std::list<Queue> queues{1};  // The first is the default stream.
  std::list<std::span<const std::byte>> pins;
  std::shared_ptr<device::Backend> host = device::open_cpu();

  Queue& queue(Stream stream) {
    return stream.handle == nullptr ? queues.front() : *static_cast<Queue*>(stream.handle);
  }

  Mark end_of(Stream stream) {
    Queue& one = queue(stream);
    return {&one, one.finished + std::ssize(one.work)};
  }

  void check_within_a_pin(const void* address, std::int64_t bytes) const {
    const auto* start = static_cast<const std::byte*>(address);
    for (const auto pin : pins) {
      const std::byte* end = pin.data() + pin.size();
      if (start >= pin.data() && start < end && start + bytes > end)
        throw Error("a copy spans two pins");
    }
  }
};

ModelGpu::ModelGpu(bool peer_access) : state_(std::make_unique<State>()) {
  state_->peer_access = peer_access;
}

ModelGpu::~ModelGpu() = default;

void ModelGpu::enqueue(Stream stream, std::function<void()> work) {
  const std::scoped_lock lock(state_->mutex);
  state_->queue(stream).work.push_back(std::move(work));
}

void ModelGpu::synchronize(Stream stream) {
  const std::scoped_lock lock(state_->mutex);
  state_->end_of(stream).reach();
}

void ModelGpu::fail_copy(int count) {
  const std::scoped_lock lock(state_->mutex);
  state_->copies_to_failure = count;
}

void ModelGpu::stall(bool stalled) {
  const std::scoped_lock lock(state_->mutex);
  state_->stalled = stalled;
}

device::Memory ModelGpu::allocate(std::int64_t bytes) {
  auto memory = state_->host->allocate(bytes);
  std::memset(memory.get(), 0x7b, bytes);
  return memory;
}

device::Memory ModelGpu::pin(std::byte* host, std::int64_t bytes) {
  const std::scoped_lock lock(state_->mutex);
  state_->pins.emplace_front(host, bytes);
  return {host, [](std::byte*) {}};
}

device::OwnedStream ModelGpu::make_stream() {
  const std::scoped_lock lock(state_->mutex);
  return {&state_->queues.emplace_back(), [](Queue*) {}};
}

device::Event ModelGpu::make_event() { return std::make_shared<Mark>(); }

void ModelGpu::record(const device::Event& event, Stream stream) {
  const std::scoped_lock lock(state_->mutex);
  *static_cast<Mark*>(event.get()) = state_->end_of(stream);
}

void ModelGpu::wait(Stream stream, const device::Event& event) {
  const std::scoped_lock lock(state_->mutex);
  state_->queue(stream).work.emplace_back(
      [mark = *static_cast<Mark*>(event.get())] { mark.reach(); });
}

bool ModelGpu::passed(const device::Event& event) {
  const std::scoped_lock lock(state_->mutex);
  const Mark mark = *static_cast<Mark*>(event.get());
  if (!state_->stalled) mark.reach();
  return mark.queue == nullptr || mark.queue->finished >= mark.length;
}

void ModelGpu::copy(std::span<const device::Copy> copies, Stream stream) {
  const std::scoped_lock lock(state_->mutex);
  if (--state_->copies_to_failure == 0) throw Error("the copy failed");
  for (const auto one : copies) {
    state_->check_within_a_pin(one.to, one.bytes);
    state_->check_within_a_pin(one.from, one.bytes);
    state_->queue(stream).work.emplace_back([one] { std::memcpy(one.to, one.from, one.bytes); });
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
