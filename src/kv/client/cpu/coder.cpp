#include "kv/client/cpu/coder.hpp"

#include <algorithm>
#include <cstring>
#include <exception>
#include <iterator>
#include <mutex>
#include <utility>

#include "core/environment.hpp"
#include "core/secret_memory.hpp"
#include "record/codec.hpp"
#include "record/cpu/segments.hpp"

namespace tokenferry::kv {
namespace {

using device::Stores;

// A save reads its pages twice, to size the records and to write them; this much stays cached.
constexpr std::int64_t kSaveStepBytes = std::int64_t{8} << 20;

/// One segment of one chunk.
struct Segment {
  const PageView* part;
  std::int64_t chunk;
  std::uint32_t number;
  std::uint32_t start;  ///< In the chunk's pages of that tensor.
  std::uint32_t bytes;
};

/// The work on one task.
class Coding {
 public:
  Coding(const HostTask& task, ThreadPool& threads, const device::Vectors& vectors)
      : pool_(task.batch.pool()),
        threads_(threads),
        vectors_(vectors),
        batch_(&task.batch),
        layer_(&task.views),
        pages_(task.pages),
        cancelled_(&task.cancelled),
        stores_(task.stores) {}

  void load(std::size_t layer, std::int64_t first, std::int64_t end) {
    SecretVector<record::SealContext> contexts(end - first);
    for (auto chunk = first; chunk < end; ++chunk)
      contexts[chunk - first] = batch_->seal_context(layer, chunk);
    std::vector<std::atomic<bool>> failed(contexts.size());
    for_segments(first, end, [&](const Segment& segment, record::Segments& segments) {
      const std::byte* record = pool_.at(batch_->extent(layer, segment.chunk).offset);
      if (const std::byte* raw = segments.read(contexts[segment.chunk - first], segment.number,
                                               segment.bytes, record)) {
        scatter(segment, raw);
      } else {
        failed[segment.chunk - first] = true;
      }
    });
    static const std::atomic<bool> never = false;
    cancelled_ = &never;  // What is reported as zeroed must be.
    for (auto chunk = first; chunk < end; ++chunk) {
      if (!failed[chunk - first]) continue;
      batch_->fail(chunk);
      for_segments(chunk, chunk + 1, [&](const Segment& segment, record::Segments& segments) {
        std::memset(segments.raw(), 0, segment.bytes);
        scatter(segment, segments.raw());
      });
    }
  }

  void save(std::size_t layer, std::int64_t first, std::int64_t end) {
    const std::uint32_t count = layer_->segments;
    std::vector<record::Form> forms((end - first) * count);
    const auto form_of = [&](const Segment& segment) {
      return &forms[((segment.chunk - first) * count) + segment.number];
    };
    for_segments(first, end, [&](const Segment& segment, record::Segments& segments) {
      *form_of(segment) = record::raw_form(segment.bytes);
      if (!segment.part->packed || !record::packable(segment.bytes)) return;
      gather(segment, segments.raw(), Stores::cached);
      *form_of(segment) = segments.measure(segment.bytes);
    });
    if (*cancelled_) return;

    std::vector<std::uint32_t> sizes(end - first);
    for (std::size_t i = 0; i < sizes.size(); ++i)
      sizes[i] = record::arrange(&forms[i * count], count);
    batch_->allocate(first, sizes);
    end = std::clamp(batch_->chunks(), first, end);
    SecretVector<record::SealContext> contexts;
    for (auto chunk = first; chunk < end; ++chunk) {
      record::Header& header =
          contexts.emplace_back(batch_->seal_context(layer, chunk)).identity.header;
      header.record_bytes = sizes[chunk - first];
      std::memcpy(pool_.at(batch_->extent(layer, chunk).offset), &header, sizeof header);
    }

    for_segments(first, end, [&](const Segment& segment, record::Segments& segments) {
      const record::SealContext& context = contexts[segment.chunk - first];
      const record::Entry entry{*form_of(segment), {}};
      std::byte* record = pool_.at(batch_->extent(layer, segment.chunk).offset);
      if (context.sealed() || entry.form.mode != record::Mode::raw ||
          entry.form.bytes != segment.bytes) {
        gather(segment, segments.raw(), Stores::cached);
        segments.write(context, segment.number, entry.form, segment.bytes, record);
      } else {  // Nothing to do but copy.
        gather(segment, record + entry.form.offset, stores_);
        std::memcpy(record + record::entry_at(segment.number), &entry, sizeof entry);
      }
    });
  }

 private:
  /// Visits every segment of the chunks from `first` to `end`, on all threads.
  template <class Visit>
  void for_segments(std::int64_t first, std::int64_t end, const Visit& visit) {
    std::mutex mutex;
    std::exception_ptr failure;
    threads_.for_ranges(
        (end - first) * layer_->segments, record::kSegmentBytes, [&](auto begin, auto stop) {
          try {
            thread_local const auto segments = std::make_unique<record::Segments>();
            for (auto item = begin; item < stop && !*cancelled_; ++item) {
              const auto number = static_cast<std::uint32_t>(item % layer_->segments);
              const PageView* part = layer_->parts.data();
              while (number >= part->first_segment + part->segments()) ++part;
              const std::uint32_t own = number - part->first_segment;
              visit(Segment{part, first + (item / layer_->segments), number,
                            own * record::kSegmentBytes, part->segment_bytes(own)},
                    *segments);
            }
            segments->forget_key();
          } catch (...) {
            const std::scoped_lock lock(mutex);
            failure = std::current_exception();
          }
          vectors_.fence();
        });
    if (failure) std::rethrow_exception(failure);
  }

  /// Contiguous bytes of a page. They have no address if the transfer leaves the page out.
  struct Run {
    std::byte* address;
    std::int64_t bytes;
  };

  [[nodiscard]] Run run_at(const Segment& segment, std::int64_t at) const {
    if (std::cmp_greater_equal(at, segment.bytes)) return {};
    const PageView& part = *segment.part;
    const std::int64_t byte = segment.start + at;
    const std::int64_t page =
        (segment.chunk * batch_->layout().chunk_pages) + (byte / part.page_bytes) - pages_.skipped;
    const std::int64_t bytes =
        std::min(part.run_bytes - (byte % part.run_bytes), segment.bytes - at);
    if (page < 0 || page >= std::ssize(pages_.ids)) return {nullptr, bytes};
    const auto run = static_cast<std::uint32_t>(byte % part.page_bytes / part.run_bytes);
    return {part.page(pages_.ids[page]) + part.run_offset(run) + (byte % part.run_bytes), bytes};
  }

  void gather(const Segment& segment, std::byte* to, Stores stores) const {
    std::int64_t at = 0;
    for (Run run = run_at(segment, 0); run.bytes > 0;) {
      std::byte* target = to + at;
      at += run.bytes;
      const Run next = run_at(segment, at);
      vectors_.copy({run.address, &target, 1, run.bytes, next.address}, stores);
      run = next;
    }
  }

  void scatter(const Segment& segment, const std::byte* from) const {
    for (std::int64_t at = 0; std::cmp_less(at, segment.bytes);) {
      const Run run = run_at(segment, at);
      if (run.address != nullptr)
        vectors_.copy({from + at, &run.address, 1, run.bytes, from + at + run.bytes}, stores_);
      at += run.bytes;
    }
  }

  const PinnedPool& pool_;
  ThreadPool& threads_;
  const device::Vectors& vectors_;
  RecordBatch* batch_;
  const Layer* layer_;
  const PageList& pages_;
  const std::atomic<bool>* cancelled_;
  Stores stores_;
};

}  // namespace

HostCoder::HostCoder()
    : threads_(environment::threads()), vectors_(device::supported_vectors().front()) {}

void HostCoder::load(const HostTask& task) {
  Coding(task, threads_, vectors_).load(task.layer, task.first, task.end);
}

void HostCoder::save(const HostTask& task) {
  Coding coding(task, threads_, vectors_);
  const auto step = std::max<std::int64_t>(1, kSaveStepBytes / task.views.raw_bytes);
  const auto end = [&] { return std::min(task.end, task.batch.chunks()); };
  for (auto first = task.first; first < end() && !task.cancelled; first += step)
    coding.save(task.layer, first, std::min(first + step, end()));
}

}  // namespace tokenferry::kv
