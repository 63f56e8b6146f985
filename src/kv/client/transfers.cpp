#include <algorithm>
#include <iterator>

#include "kv/client/cpu/coder.hpp"
#include "kv/client/job.hpp"

namespace tokenferry::kv {
namespace {

/// Takes a read or a write through its steps. Methods return false if the job was cancelled.
struct StepRunner {
  TransferContext& context;
  Job& job;
  Direction direction;
  const PageList& pages;
  std::int64_t first_chunk;         ///< The one in which `pages` starts.
  std::set<std::int64_t> failed{};  ///< Chunks that failed their check.

  bool run() {
    while (true) {
      Step step;
      const auto take = [&](Seconds patience) {
        auto next = context.cache.next(*context.lease, patience);
        if (next) step = std::move(*next);
        return next.has_value();
      };
      if (!job.await_from_body(take)) return false;
      if (step.kind == Step::Kind::end) return true;
      if (!(step.kind == Step::Kind::check ? check(step) : move(step))) return false;
    }
  }

  /// Moves a step in as many batches as the job's slices need.
  bool move(Step& step) {
    Job::Pass pass;
    if (step.arriving)
      pass.arrived = std::bind_front(&Cache::arrived, &context.cache, *context.lease);
    step.records.resize(step.end - step.first);
    for (std::int64_t first = step.first;;) {
      const std::int64_t count = std::min(step.end - first, context.slice_chunks);
      RecordBatch batch(context, direction, pages_of(first, count), first,
                        std::span(step.records).subspan(first - step.first, count));
      pass.last = step.kind == Step::Kind::last && first + count == step.end;
      const bool whole = job.move(context.mover, batch, pass);
      for (const std::int64_t chunk : batch.failed()) failed.insert(first + chunk);
      first += count;
      if (!whole || first == step.end || batch.chunks() < count) return whole;
    }
  }

  /// These chunks go to no page, so the host opens them.
  bool check(Step& step) {
    RecordBatch batch(context, direction, {}, step.first, step.records);
    HostCoder coder;
    for (std::size_t layer = 0; layer < context.layout.layers.size(); ++layer) {
      if (!job.await_from_body(
              std::bind_front(&Cache::arrived, &context.cache, *context.lease, layer)))
        return false;
      coder.load({batch, layer, 0, batch.chunks(), context.layout.layers[layer], batch.pages(),
                  device::Stores::cached, job.cancelled()});
      if (job.cancelled()) return false;
    }
    for (const std::int64_t chunk : batch.failed()) failed.insert(step.first + chunk);
    return true;
  }

  [[nodiscard]] PageList pages_of(std::int64_t chunk, std::int64_t count) const {
    return pages.part(chunk - first_chunk, count, context.layout.chunk_pages);
  }
};

}  // namespace

std::int64_t run_save(TransferContext context, Job& job, const PageList& pages) {
  if (StepRunner{context, job, Direction::save, pages, 0}.run()) job.mark_all_layers_queued();
  return context.cache.finish(*context.lease, {}).added;
}

void run_load(TransferContext context, Job& job, const PageList& pages, std::int64_t first) {
  StepRunner runner{context, job, Direction::load, pages, first};
  runner.run();
  auto& failed = runner.failed;
  auto outcome = context.cache.finish(*context.lease, std::vector(failed.begin(), failed.end()));
  job.account().disk_bytes = outcome.tier_bytes["disk"];
  job.account().remote_bytes = outcome.tier_bytes["remote"];

  failed.erase(failed.begin(), failed.lower_bound(first));  // Those were only checked.
  if (failed.empty()) return;
  if (outcome.unavailable) job.account().error = "unavailable";
  std::vector<std::int32_t> ids;
  for (const std::int64_t chunk : failed)
    std::ranges::copy(runner.pages_of(chunk, 1).ids, std::back_inserter(ids));
  const auto message =
      concat("load: records of ", failed.size(), " chunks failed their check and were dropped; ",
             ids.size(), " pages hold zeros in those layers");
  throw IntegrityError(message, std::move(ids));
}

}  // namespace tokenferry::kv
