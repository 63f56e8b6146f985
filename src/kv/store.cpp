#include "kv/store.hpp"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

#include "core/check.hpp"
#include "record/header.hpp"

namespace tokenferry::kv {
namespace {

KVStoreOptions checked(KVStoreOptions options) {
  const char* operation = "KVStore";
  if (options.model.empty()) refuse(operation, "model must name the weights, got an empty string");
  require_range(operation, "the shard count", options.shard_count, 1, 1 << 20);
  require_range(operation, "the shard index", options.shard_index, 0, options.shard_count - 1);
  require_range(operation, "page_tokens", options.page_tokens, 1, 1 << 20);
  require_range(operation, "chunk_tokens", options.chunk_tokens, 1, 1 << 20);
  if (options.chunk_tokens % options.page_tokens != 0) {
    refuse(operation, "chunk_tokens must be a multiple of page_tokens = ", options.page_tokens,
           ", got ", options.chunk_tokens);
  }
  check_timeout(operation, options.timeout);
  return options;
}

/// Two writers of one page would leave a mixture in it.
void check_distinct(std::span<const std::int32_t> ids, std::int64_t page_count) {
  std::vector<bool> seen(page_count);
  for (const std::int32_t id : ids) {
    if (seen[id]) refuse("load", "page_ids must differ from each other, got ", id, " twice");
    seen[id] = true;
  }
}

}  // namespace

Store::Store(const Pages& pages, KVStoreOptions options, const Hardware& hardware)
    : options_(checked(std::move(options))),
      layout_("KVStore", pages, options_.chunk_tokens / options_.page_tokens),
      keys_(record::random_key(), options_, layout_),
      backend_(hardware.open_backend(layout_.device)),
      pool_(std::make_unique<Pool>(*backend_, layout_, options_.capacity, hardware.pin_bytes)),
      index_(std::make_shared<Index>(pool_->slots())),
      saver_(hardware.make_mover({Direction::save, *backend_, *pool_, layout_, options_.timeout})),
      loader_(
          hardware.make_mover({Direction::load, *backend_, *pool_, layout_, options_.timeout})) {}

Transfer Store::save(std::span<const std::int32_t> tokens, std::span<const std::int32_t> page_ids,
                     const KeyScope& scope, Stream stream) {
  auto keys = keys_.of("save", tokens, scope);
  const auto lock = enter("save");
  auto ids = select_pages("save", page_ids, 0, std::ssize(keys) * options_.chunk_tokens);
  return submit(saves_, stream, [this, keys = std::move(keys), ids = std::move(ids)](Job& job) {
    run_save(job, keys, ids);
  });
}

// What the store lacks is decided here and not in `save`. Saves run one at a time, so each sees all
// that earlier ones stored, and the index never holds a chunk that is half written.
void Store::run_save(Job& job, std::span<const Key> keys, std::span<const std::int32_t> page_ids) {
  const auto prefix = index_->find(keys);
  const auto slots = index_->reserve(std::ssize(keys) - prefix->size());
  bool complete = false;
  try {
    const auto ids =
        page_ids.subspan(prefix->size() * layout_.chunk_pages, slots.size() * layout_.chunk_pages);
    complete = job.move(*saver_, layout_, *pool_, slots, {{ids.begin(), ids.end()}});
  } catch (...) {
    index_->give_back(slots);
    throw;
  }
  if (!complete) {
    index_->give_back(slots);
    return;
  }
  for (std::size_t layer = 0; layer < layout_.layers.size(); ++layer) {
    const record::Header header{
        .payload_bytes = static_cast<std::uint64_t>(layout_.layers[layer].payload_bytes)};
    for (const Slot slot : slots) {
      std::memcpy(pool_->at(pool_->record_offset(layer, slot)), &header, sizeof header);
    }
  }
  index_->insert(*prefix, keys.subspan(prefix->size()), slots);
}

Hit Store::lookup(std::span<const std::int32_t> tokens, const KeyScope& scope) {
  const auto keys = keys_.of("lookup", tokens, scope);
  const auto lock = enter("lookup");
  Hit hit;
  hit.lease_ = index_->find(keys);
  hit.tokens_ = hit.lease_->size() * options_.chunk_tokens;
  lookup_tokens_ += std::ssize(tokens);
  hit_tokens_ += hit.tokens_;
  return hit;
}

Transfer Store::load(const Hit& hit, std::span<const std::int32_t> page_ids,
                     const LoadOptions& options) {
  const auto lock = enter("load");
  if (!hit.lease_) refuse("load", "the hit has been released");
  if (!hit.lease_->from(*index_))
    refuse("load", "the hit is from another store, or from before reset");
  const std::int64_t start = options.start;
  const std::int64_t stop = options.stop.value_or(hit.tokens_);
  require_range("load", "stop", stop, 0, hit.tokens_);
  require_range("load", "start", start, 0, stop);
  if (start % options_.page_tokens != 0 || stop % options_.page_tokens != 0) {
    refuse("load", "start and stop must be multiples of page_tokens = ", options_.page_tokens,
           ", got ", start, " and ", stop);
  }
  PageList pages{select_pages("load", page_ids, start, stop),
                 start % options_.chunk_tokens / options_.page_tokens};
  check_distinct(pages.ids, layout_.page_count);

  std::vector<Slot> slots;
  if (start < stop) {
    for (auto chunk = start / options_.chunk_tokens; chunk * options_.chunk_tokens < stop;
         ++chunk) {
      slots.push_back(hit.lease_->slot(chunk));
    }
  }
  // The job shares the lease, so the caller may release the hit at once.
  return submit(loads_, options.stream,
                [this, lease = hit.lease_, slots = std::move(slots), pages = std::move(pages)](
                    Job& job) { job.move(*loader_, layout_, *pool_, slots, pages); });
}

std::vector<std::int32_t> Store::select_pages(const char* operation,
                                              std::span<const std::int32_t> page_ids,
                                              std::int64_t start, std::int64_t stop) const {
  if (start == stop) return {};
  const std::int64_t begin = start / options_.page_tokens;
  const std::int64_t end = stop / options_.page_tokens;
  if (std::ssize(page_ids) < end) {
    refuse(operation, "page_ids must name ", end, " pages for ", stop, " tokens, got ",
           page_ids.size());
  }
  for (auto i = begin; i < end; ++i) {
    if (page_ids[i] < 0 || page_ids[i] >= layout_.page_count) {
      refuse(operation, "page_ids must be from 0 to ", layout_.page_count - 1, ", got ",
             page_ids[i], " at position ", i);
    }
  }
  return {page_ids.begin() + begin, page_ids.begin() + end};
}

Transfer Store::submit(Lane& lane, Stream stream, Job::Body body) {
  auto job = std::make_shared<Job>(backend_, layout_.layers.size(), stream, options_.timeout,
                                   std::move(body));
  lane.submit(job);
  return Transfer(std::move(job));
}

void Store::flush() {
  enter("flush").unlock();
  if (const auto failure = saves_.drain("flush", options_.timeout)) std::rethrow_exception(failure);
}

void Store::rebind(const Pages& pages) {
  const auto lock = enter("rebind");
  Layout layout("rebind", pages, layout_.chunk_pages);
  layout_.check_matches("rebind", layout);
  drain("rebind");
  layout_ = std::move(layout);
}

void Store::reset() {
  const auto lock = enter("reset");
  drain("reset");
  index_ = std::make_shared<Index>(pool_->slots());
  lookup_tokens_ = 0;
  hit_tokens_ = 0;
}

KVStoreStats Store::stats() {
  const auto lock = enter("stats");
  const auto counts = index_->counts();
  return {.pool_bytes = pool_->bytes(),
          .raw_bytes = counts.chunks * layout_.chunk_raw_bytes,
          .stored_bytes = counts.chunks * layout_.chunk_stored_bytes,
          .chunks = counts.chunks,
          .leased_chunks = counts.leased,
          .saved_chunks = counts.inserted,
          .skipped_chunks = counts.refused,
          .evicted_chunks = counts.evicted,
          .lookup_tokens = lookup_tokens_,
          .hit_tokens = hit_tokens_,
          .pinned = pool_->pinned()};
}

void Store::close() {
  const std::scoped_lock lock(mutex_);
  const auto failure = drain("close");
  saver_.reset();
  loader_.reset();
  index_.reset();
  pool_.reset();
  if (failure) std::rethrow_exception(failure);
}

std::unique_lock<std::mutex> Store::enter(const char* operation) {
  std::unique_lock lock(mutex_);
  if (!pool_) refuse(operation, "the store is closed");
  return lock;
}

/// Returns a failed save, which nobody may have waited for. A load's caller sees its own.
std::exception_ptr Store::drain(const char* operation) {
  loads_.drain(operation, options_.timeout);
  return saves_.drain(operation, options_.timeout);
}

}  // namespace tokenferry::kv
