#include "fabric/network/coder.hpp"

#include <array>
#include <exception>
#include <mutex>

#include "core/thread_pool.hpp"
#include "record/codec.hpp"
#include "record/cpu/segments.hpp"

namespace tokenferry::fabric {
namespace {

std::array<record::Run, 1> runs_of(const SegmentTask& task) {
  return {{{task.raw, task.raw_bytes}}};
}

class CpuCoder final : public Coder {
 public:
  explicit CpuCoder(int threads) : threads_(threads) {}

  void measure(std::span<SegmentTask> tasks, Stream /*stream*/) override {
    for_each(tasks, [](SegmentTask& task, record::Segments& segments) {
      task.form = record::raw_form(task.raw_bytes);
      if (!task.packed || !record::packable(task.raw_bytes)) return;
      task.form = segments.measure(runs_of(task));
    });
  }

  void seal(std::span<SegmentTask> tasks, Stream /*stream*/) override {
    for_each(tasks, [](const SegmentTask& task, record::Segments& segments) {
      segments.write(*task.context, task.number, task.form, runs_of(task), task.record);
    });
  }

  void open(std::span<SegmentTask> tasks, Stream /*stream*/) override {
    for_each(tasks, [](SegmentTask& task, record::Segments& segments) {
      task.failed = !segments.read(*task.context, task.number, runs_of(task), task.record);
    });
  }

 private:
  void for_each(std::span<SegmentTask> tasks,
                const std::function<void(SegmentTask&, record::Segments&)>& visit) {
    std::mutex mutex;
    std::exception_ptr failure;
    threads_.for_ranges(std::ssize(tasks), record::kSegmentBytes, [&](auto begin, auto end) {
      try {
        thread_local const auto segments = std::make_unique<record::Segments>();
        for (auto& task : tasks.subspan(begin, end - begin)) visit(task, *segments);
        segments->finish();
      } catch (...) {
        const std::scoped_lock lock(mutex);
        failure = std::current_exception();
      }
    });
    if (failure) std::rethrow_exception(failure);
  }

  ThreadPool threads_;
};

}  // namespace

std::unique_ptr<Coder> cpu_coder(int threads) { return std::make_unique<CpuCoder>(threads); }

}  // namespace tokenferry::fabric
