#include <algorithm>
#include <array>
#include <iterator>
#include <optional>
#include <set>
#include <utility>

#include "kv/depot.hpp"
#include "kv/tiers/fetch.hpp"

namespace tokenferry::kv {
namespace {

/// One load. Chunks are numbered from the start of their sequence.
class Loading {
 public:
  Loading(Depot& depot, Job& job, const Found& found, std::int64_t first, const PageList& pages)
      : depot_(depot),
        job_(job),
        found_(found),
        pages_(pages),
        first_(first),
        end_(first + pages.chunks(depot.layout.chunk_pages)),
        pooled_(found.pooled.get()) {}

  void run() {
    if (end_ > std::max(first_, pooled_->size())) {
      // An earlier load may have brought more into the pool since the lookup.
      prefix_ = depot_.index.find(std::span(found_.keys).first(end_), Use::transfer);
      if (prefix_->size() >= pooled_->size()) pooled_ = prefix_.get();
    }
    const std::int64_t lowest = std::clamp(pooled_->size(), first_, end_);
    std::vector<Records> records;
    for (auto chunk = first_; chunk < lowest; ++chunk) records.push_back(pooled_->records(chunk));
    if (lowest == end_) {
      pass(first_, records, {});
    } else {
      fetch(lowest, std::move(records));
    }
    report_failures(lowest);
  }

 private:
  /// Loads `records`, and the chunks from `lowest` on, which the pool lacks.
  void fetch(std::int64_t lowest, std::vector<Records> records) {
    const Manifest manifest(found_.below, found_.keys, lowest, end_);
    if (!job_.await_from_body([&](Seconds patience) { return manifest.read(patience); })) return;
    manifest.add_to(job_.account());
    const std::int64_t most = depot_.pool.most_chunks() - std::ssize(records);
    Fetch main(manifest, depot_.pool, {depot_.index, depot_.share}, lowest,
               std::min(end_, lowest + most));
    if (!overflow(manifest, main)) return;
    std::ranges::copy(main.room().records(), std::back_inserter(records));
    const bool whole = pass(first_, records, arrival(main, true));
    main.stop();
    // An outage, or a server's eviction, is no sign that anyone has changed data.
    const auto damaged = [&](std::int64_t chunk) {
      return chunk < lowest || manifest.delivered(chunk);
    };
    if (!failed_.empty() && std::ranges::none_of(failed_, damaged))
      job_.account().error = "unavailable";
    if (!whole || pooled_ != prefix_.get() || prefix_->size() != lowest) return;
    // They stay in the pool, up to the first that failed.
    if (!failed_.empty()) main.room().keep(std::max<std::int64_t>(0, *failed_.begin() - lowest));
    main.room().commit(*prefix_, std::span(found_.keys).subspan(lowest, main.room().chunks()));
  }

  /// Loads what does not fit behind `main` through the pool's spare room, of which one half is read
  /// into while the other is moved. That comes first, so that the model can follow the main pass
  /// layer by layer. False if the job was cancelled.
  bool overflow(const Manifest& manifest, Fetch& main) {
    std::array<std::optional<Index>, 2> indices;
    std::array<std::unique_ptr<Fetch>, 2> fetches;
    std::int64_t next = main.end();
    const auto start = [&](int half) {
      fetches[half].reset();
      if (next == end_) {
        main.start();
        return;
      }
      fetches[half] = std::make_unique<Fetch>(
          manifest, depot_.pool, Room{indices[half].emplace(depot_.pool.spare(half))}, next,
          std::min(end_, next + depot_.pool.spare_chunks()));
      fetches[half]->start();
      next = fetches[half]->end();
    };
    start(0);
    for (int half = 0; fetches[half]; half = 1 - half) {
      start(1 - half);
      Fetch& fetch = *fetches[half];
      if (!pass(fetch.first(), fetch.room().records(), arrival(fetch, false))) return false;
    }
    return true;
  }

  static Job::Pass arrival(const Fetch& fetch, bool last) {
    return {last, [&fetch](std::size_t layer, Seconds patience) {
              return fetch.arrived(layer, patience);
            }};
  }

  bool pass(std::int64_t first, const std::vector<Records>& records, const Job::Pass& how) {
    Shipment shipment(depot_.setting(),
                      pages_.part(first - first_, std::ssize(records), depot_.layout.chunk_pages),
                      std::span(found_.keys).subspan(first), records);
    const bool whole = job_.move(depot_.mover, shipment, how);
    for (const std::int64_t chunk : shipment.failed()) failed_.insert(first + chunk);
    return whole;
  }

  void report_failures(std::int64_t lowest) const {
    if (failed_.empty()) return;
    if (*failed_.begin() < lowest) depot_.index.drop(*pooled_, *failed_.begin());
    found_.below.drop({failed_.lower_bound(lowest), failed_.end()});
    std::vector<std::int32_t> ids;
    for (const std::int64_t chunk : failed_) {
      std::ranges::copy(pages_.part(chunk - first_, 1, depot_.layout.chunk_pages).ids,
                        std::back_inserter(ids));
    }
    const auto message =
        concat("load: records of ", failed_.size(), " chunks failed their check and were dropped; ",
               ids.size(), " pages hold zeros in those layers");
    throw IntegrityError(message, std::move(ids));
  }

  Depot& depot_;
  Job& job_;
  const Found& found_;
  const PageList& pages_;
  std::int64_t first_;
  std::int64_t end_;
  const Lease* pooled_;
  std::shared_ptr<Lease> prefix_;
  std::set<std::int64_t> failed_;
};

}  // namespace

void run_load(Depot depot, Job& job, const Found& found, std::int64_t first,
              const PageList& pages) {
  Loading(depot, job, found, first, pages).run();
}

}  // namespace tokenferry::kv
