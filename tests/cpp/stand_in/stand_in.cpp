#include "stand_in/stand_in.hpp"

#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <utility>

#include "stand_in/call.hpp"

namespace tokenferry::stand_in {
namespace {

std::shared_ptr<Queue> queue_of(Call& call, Stream stream, int gpu) {
  return call.machine.queue(static_cast<cudaStream_t>(stream.handle), gpu);
}

/// Seeds each test by its name and `TOKENFERRY_SEED`, and fails one that leaves a fault.
class Listener final : public ::testing::EmptyTestEventListener {
 public:
  void OnTestStart(const ::testing::TestInfo& test) override {
    const char* seed = std::getenv("TOKENFERRY_SEED");  // NOLINT(concurrency-mt-unsafe)
    Call().machine.random().seed(std::hash<std::string>()(
        concat(test.test_suite_name(), test.name(), seed == nullptr ? "" : seed)));
  }

  void OnTestEnd(const ::testing::TestInfo& /*test*/) override {
    serve([](Call& call) { call.machine.reset(call.lock); });
    for (const std::string& fault : take_faults()) ADD_FAILURE() << "CUDA stand-in: " << fault;
  }

  void OnTestProgramEnd(const ::testing::UnitTest& /*tests*/) override {
    const char* path = std::getenv("TOKENFERRY_KERNEL_LIST");  // NOLINT(concurrency-mt-unsafe)
    if (path == nullptr) return;
    const Call call;
    std::ofstream list(path);
    for (const auto& [function, kernel] : call.machine.kernels) {
      list << (kernel.executed ? "executed " : "idle ") << kernel.name() << '\n';
    }
  }
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
const bool kListening =
    (::testing::UnitTest::GetInstance()->listeners().Append(new Listener), true);

}  // namespace

void* allocate_managed(std::size_t bytes) {
  return Call().machine.memory.allocate_host(Region::managed, bytes).data;
}

void free_managed(void* data) noexcept {
  serve([&](Call& call) { call.machine.memory.remove(*call.machine.memory.find(data)); });
}

void copy_now(void* to, const void* from, std::size_t bytes) {
  const Call call;
  std::memcpy(call.machine.memory.locate(to, bytes), call.machine.memory.locate(from, bytes),
              bytes);
}

Stream Gpu::new_stream() const { return {Call().machine.create_stream(index_)}; }

void Gpu::enqueue(Stream stream, std::function<void()> work) const {
  Call call;
  call.machine.enqueue(queue_of(call, stream, index_), once(std::move(work)));
}

void Gpu::synchronize(Stream stream) const {
  Call call;
  call.machine.finish(call.lock, Machine::end(queue_of(call, stream, index_)));
}

Graph Gpu::capture(Stream stream, const std::function<void()>& body) const {
  Call call;
  require(stream.handle != nullptr, "the default stream cannot be captured");
  static std::uint64_t last = 0;
  const auto capture = std::make_shared<Capture>(Capture{++last});
  const auto queue = queue_of(call, stream, index_);
  queue->capture = call.machine.captures.emplace_back(capture);
  call.lock.unlock();
  std::exception_ptr error;
  try {
    body();
  } catch (...) {
    error = std::current_exception();
  }
  call.lock.lock();
  const bool joined = queue->behind.size() == capture->graph.size();
  call.machine.end_capture(capture);
  if (error) std::rethrow_exception(error);
  require(!capture->spoilt, "the capture was spoilt");
  require(joined, "the capture ends with work that is not joined to its stream");
  return capture;
}

void Gpu::replay(const Graph& graph, Stream stream) const {
  Call call;
  for (const Work& work : static_cast<const Capture*>(graph.get())->graph) {
    call.machine.enqueue(queue_of(call, stream, index_), work);
  }
}

void Gpu::stall(bool stalled) const { Call().machine.gpus[index_].stalled = stalled; }
void Gpu::occupy(bool occupied) const { Call().machine.gpus[index_].occupied = occupied; }
void Gpu::run_on_demand(bool only) const { Call().machine.gpus[index_].on_demand = only; }
void Gpu::fail_copy(int count) const { Call().machine.gpus[index_].copies_to_failure = count; }
void Gpu::allow_peer_access(bool allowed) const {
  Call().machine.gpus[index_].peer_access = allowed;
}
void Gpu::limit_memory(std::int64_t bytes) const {
  Call().machine.gpus[index_].memory_limit = bytes;
}

Counts Gpu::take_counts() const { return std::exchange(Call().machine.gpus[index_].counts, {}); }

std::vector<std::string> take_faults() { return std::exchange(Call().machine.faults, {}); }

}  // namespace tokenferry::stand_in
