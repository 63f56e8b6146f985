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
#include "record/digest.hpp"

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

/// What a thread keeps from task to task.
struct CodingThread {
  record::Segments segments;
  std::vector<record::Run> runs;
};

/// The work on one task.
class Coding {
 public:
  Coding(const HostTask& task, ThreadPool& threads)
      : pool_(task.batch.pool()),
        threads_(threads),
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
    for_segments(first, end, [&](const Segment& segment, CodingThread& own) {
      if (!own.segments.read(contexts[segment.chunk - first], segment.number, runs_of(segment, own),
                             record_of(layer, segment.chunk), stores_)) {
        failed[segment.chunk - first] = true;
      }
    });
    static const std::atomic<bool> never = false;
    cancelled_ = &never;  // What is reported as zeroed must be.
    for (auto chunk = first; chunk < end; ++chunk) {
      if (!failed[chunk - first]) continue;
      batch_->fail(chunk);
      for_segments(chunk, chunk + 1, [&](const Segment& segment, CodingThread& own) {
        for (const auto [address, bytes] : runs_of(segment, own)) {
          if (address != nullptr) std::memset(address, 0, bytes);
        }
      });
    }
  }

  void save(std::size_t layer, std::int64_t first, std::int64_t end) {
    const std::uint32_t count = layer_->segments;
    std::vector<record::Form> forms((end - first) * count);
    const auto form_of = [&](const Segment& segment) {
      return &forms[((segment.chunk - first) * count) + segment.number];
    };
    for_segments(first, end, [&](const Segment& segment, CodingThread& own) {
      *form_of(segment) = record::raw_form(segment.bytes);
      if (!segment.part->packed || !record::packable(segment.bytes)) return;
      *form_of(segment) = own.segments.measure(runs_of(segment, own));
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
      std::memcpy(record_of(layer, chunk), &header, sizeof header);
    }

    for_segments(first, end, [&](const Segment& segment, CodingThread& own) {
      own.segments.write(contexts[segment.chunk - first], segment.number, *form_of(segment),
                         runs_of(segment, own), record_of(layer, segment.chunk), stores_);
    });
  }

  void reseal(Piece piece, std::span<record::SealContext* const> contexts, std::byte* to) {
    SecretVector<record::SealContext> renewed(contexts.size());
    std::vector<std::byte*> places;
    for (std::int64_t i = 0; i < piece.count; ++i) {
      const std::int64_t bytes = batch_->extent(piece.layer, piece.first + i).bytes;
      places.push_back(std::exchange(to, to + bytes));
      renewed[i] = *contexts[i];
      record::Header& header = renewed[i].identity.header;
      if (header.cipher != HostCoder::kCipher) {
        std::memcpy(places[i], record_of(piece.layer, piece.first + i), bytes);
        continue;
      }
      header.cipher = record::Cipher::chacha20_poly1305;
      header.version = record::version_for(header.cipher);
      std::memcpy(renewed[i].key, record::random_key().data(), sizeof renewed[i].key);
    }
    std::vector<std::atomic<bool>> failed(contexts.size());
    for_segments(
        piece.first, piece.first + piece.count, [&](const Segment& segment, CodingThread& own) {
          const std::int64_t i = segment.chunk - piece.first;
          if (contexts[i]->identity.header.cipher == HostCoder::kCipher &&
              !own.segments.reseal(*contexts[i], segment.number, segment.bytes,
                                   record_of(piece.layer, segment.chunk), renewed[i], places[i])) {
            failed[i] = true;
          }
        });
    for (std::int64_t i = 0; i < piece.count; ++i)
      *contexts[i] = failed[i] ? record::SealContext{} : renewed[i];
    wipe_stack();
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
            thread_local const auto thread = std::make_unique<CodingThread>();
            for (auto item = begin; item < stop && !*cancelled_; ++item) {
              const auto number = static_cast<std::uint32_t>(item % layer_->segments);
              const PageView* part = layer_->parts.data();
              while (number >= part->first_segment + part->segments()) ++part;
              const std::uint32_t own = number - part->first_segment;
              visit(Segment{part, first + (item / layer_->segments), number,
                            own * record::kSegmentBytes, part->segment_bytes(own)},
                    *thread);
            }
            thread->segments.finish();
          } catch (...) {
            const std::scoped_lock lock(mutex);
            failure = std::current_exception();
          }
        });
    if (failure) std::rethrow_exception(failure);
  }

  [[nodiscard]] std::byte* record_of(std::size_t layer, std::int64_t chunk) const {
    return pool_.at(batch_->extent(layer, chunk).offset);
  }

  /// Where the segment lies in the pages. It is valid until the thread's next call.
  record::Runs runs_of(const Segment& segment, CodingThread& own) const {
    const PageView& part = *segment.part;
    const std::int64_t page_runs = part.page_bytes / part.run_bytes;
    std::int64_t page = (segment.chunk * batch_->layout().chunk_pages) +
                        (segment.start / part.page_bytes) - pages_.skipped;
    std::int64_t run = segment.start % part.page_bytes / part.run_bytes;
    std::int64_t within = segment.start % part.run_bytes;
    own.runs.clear();
    for (std::int64_t left = segment.bytes; left > 0; within = 0) {
      const std::int64_t bytes = std::min(part.run_bytes - within, left);
      const bool wanted = page >= 0 && page < std::ssize(pages_.ids);
      own.runs.push_back(
          {wanted ? part.page(pages_.ids[page]) + part.run_offset(run) + within : nullptr,
           static_cast<std::uint32_t>(bytes)});
      left -= bytes;
      if (++run < page_runs) continue;
      run = 0;
      ++page;
    }
    return own.runs;
  }

  const PinnedPool& pool_;
  ThreadPool& threads_;
  RecordBatch* batch_;
  const Layer* layer_;
  const PageList& pages_;
  const std::atomic<bool>* cancelled_;
  Stores stores_;
};

}  // namespace

HostCoder::HostCoder() : threads_(environment::threads()) {}

void HostCoder::load(const HostTask& task) {
  Coding(task, threads_).load(task.layer, task.first, task.end);
}

void HostCoder::save(const HostTask& task) {
  Coding coding(task, threads_);
  const auto step = std::max<std::int64_t>(1, kSaveStepBytes / task.views.raw_bytes);
  const auto end = [&] { return std::min(task.end, task.batch.chunks()); };
  for (auto first = task.first; first < end() && !task.cancelled; first += step)
    coding.save(task.layer, first, std::min(first + step, end()));
}

void HostCoder::reseal(RecordBatch& batch, Piece piece,
                       std::span<record::SealContext* const> contexts, std::byte* to) {
  static const std::atomic<bool> never = false;
  const HostTask task{batch,
                      piece.layer,
                      piece.first,
                      piece.first + piece.count,
                      batch.layout().layers[piece.layer],
                      batch.pages(),
                      Stores::cached,
                      never};
  Coding(task, threads_).reseal(piece, contexts, to);
}

}  // namespace tokenferry::kv
