#include <algorithm>
#include <iterator>
#include <map>

#include "kv/client/cpu/coder.hpp"
#include "kv/client/job.hpp"

namespace tokenferry::kv {
namespace {

/// Moves the steps of a write, or of a load's reads. Methods return false if the job was cancelled.
struct StepRunner {
  TransferContext& context;
  Job& job;
  Direction direction;
  std::span<const SeriesPages> pages;
  /// The chunks that failed their check, by series: from the number in the step to the prompt's.
  std::vector<std::map<std::int64_t, std::int64_t>> failed{pages.size()};

  /// Moves or checks steps up to one of the kind `until`, or the end, and leaves that in `step`.
  bool run(LeaseId lease, Step& step, Step::Kind until = Step::Kind::end) {
    while (true) {
      const auto take = [&](Seconds patience) {
        auto next = context.cache.next(lease, patience);
        if (next) step = std::move(*next);
        return next.has_value();
      };
      if (!job.await_from_body(take)) return false;
      step.records.resize(step.end - step.first);
      if (step.kind == until || step.kind == Step::Kind::end) return true;
      const bool last = step.kind == Step::Kind::last;
      if (!(step.kind == Step::Kind::check ? check(lease, step) : move(lease, step, last)))
        return false;
    }
  }

  /// Moves a step in as many passes as the job's slices need.
  bool move(LeaseId lease, Step& step, bool last) {
    for (std::int64_t first = step.first;;) {
      const std::int64_t count = std::min(step.end - first, context.slice_chunks);
      std::vector<RecordBatch> batches;
      add_batches(lease, step, first, first + count, batches);
      const bool whole = job.move(context.mover, Pass(batches), last && first + count == step.end);
      for (const RecordBatch& batch : batches) note_failures(step, batch);
      first += count;
      const bool shrunk = direction == Direction::save && batches.front().chunks() < count;
      if (!whole || first == step.end || shrunk) return whole;
    }
  }

  /// Moves the last steps of all reads in one pass, so that the layers end in their order.
  bool move_last(std::span<const LeaseHandle> reads, std::span<Step> steps) {
    if (steps.size() == 1) return move(*reads[0], steps[0], true);
    std::int64_t chunks = 0;
    for (const Step& step : steps) chunks += step.end - step.first;
    if (chunks > context.slice_chunks) {
      for (Step& step : steps) {
        if (step.first < step.end && !move(*reads[step.series], step, false)) return false;
      }
      job.mark_all_layers_queued();
      return true;
    }
    std::vector<RecordBatch> batches;
    for (Step& step : steps) add_batches(*reads[step.series], step, step.first, step.end, batches);
    const bool whole = job.move(context.mover, Pass(batches), true);
    for (const RecordBatch& batch : batches) note_failures(steps[batch.series()], batch);
    return whole;
  }

  /// One batch, or two if loose chunks come in an order that puts a load's partial one amid others.
  void add_batches(LeaseId lease, Step& step, std::int64_t first, std::int64_t end,
                   std::vector<RecordBatch>& batches) const {
    PageList list = step.chunks.empty() ? pages_of(step.series, first, end - first) : PageList{};
    for (auto chunk = first; !step.chunks.empty() && chunk < end; ++chunk) {
      const PageList own = pages_of(step.series, prompt_chunk(step, chunk), 1);
      if (own.skipped > 0 && chunk > first) {
        batches.emplace_back(context, direction, lease, step, first, chunk - first,
                             std::exchange(list, {}));
        first = chunk;
      }
      list.skipped += own.skipped;
      list.ids.insert(list.ids.end(), own.ids.begin(), own.ids.end());
    }
    batches.emplace_back(context, direction, lease, step, first, end - first, std::move(list));
  }

  /// These chunks go to no page, so the host opens them.
  bool check(LeaseId lease, Step& step) {
    RecordBatch batch(context, direction, lease, step, step.first, step.end - step.first, {});
    HostCoder coder;
    for (std::size_t layer = 0; layer < batch.layout().layers.size(); ++layer) {
      if (!job.await_from_body(std::bind_front(&RecordBatch::arrived, &batch, layer))) return false;
      coder.load({batch, layer, 0, batch.chunks(), batch.layout().layers[layer], batch.pages(),
                  device::Stores::cached, job.cancelled()});
      if (job.cancelled()) return false;
    }
    note_failures(step, batch);
    return true;
  }

  void note_failures(const Step& step, const RecordBatch& batch) {
    for (const std::int64_t chunk : batch.failed())
      failed[step.series][chunk] = prompt_chunk(step, chunk);
  }

  [[nodiscard]] PageList pages_of(std::size_t series, std::int64_t chunk,
                                  std::int64_t count) const {
    return pages[series].pages.part(chunk - pages[series].first, count,
                                    context.groups.series()[series].layout.chunk_pages);
  }
};

}  // namespace

std::int64_t run_save(TransferContext context, Job& job, LeaseId write,
                      std::span<const SeriesPages> pages) {
  Step step;
  if (StepRunner{context, job, Direction::save, pages}.run(write, step))
    job.mark_all_layers_queued();
  return context.cache.finish(write, {}).added;
}

void run_load(TransferContext context, Job& job, std::span<const LeaseHandle> reads,
              std::span<const SeriesPages> pages) {
  StepRunner runner{context, job, Direction::load, pages};
  std::vector<Step> steps(reads.size());
  const auto run_all = [&](Step::Kind until) {
    for (std::size_t series = 0; series < reads.size(); ++series) {
      if (!runner.run(*reads[series], steps[series], until)) return false;
    }
    return true;
  };
  if (run_all(Step::Kind::last) && runner.move_last(reads, steps)) run_all(Step::Kind::end);

  std::vector<std::vector<std::int32_t>> by_group(context.groups.size());
  std::int64_t chunks = 0;
  bool unavailable = true;
  for (std::size_t series = 0; series < reads.size(); ++series) {
    std::vector<std::int64_t> failed;
    const std::int64_t earlier = chunks;
    for (const auto& [number, chunk] : runner.failed[series]) {
      failed.push_back(number);
      if (chunk < pages[series].first) continue;  // It was only checked.
      ++chunks;
      std::ranges::copy(runner.pages_of(series, chunk, 1).ids,
                        std::back_inserter(by_group[context.groups.series()[series].group]));
    }
    auto outcome = context.cache.finish(*reads[series], failed);
    job.account().disk_bytes += outcome.tier_bytes["disk"];
    job.account().remote_bytes += outcome.tier_bytes["remote"];
    if (chunks > earlier) unavailable = unavailable && outcome.unavailable;
  }
  if (chunks == 0) return;
  if (unavailable) job.account().error = "unavailable";
  std::vector<std::int32_t> ids;
  for (const auto& own : by_group) ids.insert(ids.end(), own.begin(), own.end());
  const auto message =
      concat("load: records of ", chunks, " chunks failed their check and were dropped; ",
             ids.size(), " pages hold zeros in those layers");
  throw IntegrityError(message, std::move(ids), std::move(by_group));
}

}  // namespace tokenferry::kv
