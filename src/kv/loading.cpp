#include <algorithm>
#include <array>
#include <iterator>
#include <optional>
#include <set>
#include <utility>

#include "kv/cpu/coder.hpp"
#include "kv/depot.hpp"
#include "kv/tiers/fetch.hpp"

namespace tokenferry::kv {
namespace {

/// One of the pool's two spare parts for loads, and the chunks that pass through it.
struct Spare {
  explicit Spare(FairLock& lock) : turn(lock) {}

  FairLock::Request turn;
  std::optional<Index> index;
  std::unique_ptr<Fetch> fetch;
};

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
  ///
  /// The pool keeps a chunk only behind its prefix. Where the load starts beyond what the pool has,
  /// the gap is read too, unless that would more than double the reading. A load that can leave
  /// nothing in the pool takes no room there.
  void fetch(std::int64_t lowest, std::vector<Records> records) {
    const std::int64_t held = pooled_->size();
    const bool keeps = pooled_ == prefix_.get() && lowest - held <= end_ - lowest;
    const Manifest manifest(found_.below, found_.keys, lowest, end_);
    const Manifest gap_manifest(found_.below, found_.keys, keeps ? held : lowest, lowest);
    const auto tables_read = [&](Seconds patience) {
      return manifest.read(patience) && gap_manifest.read(patience);
    };
    if (!job_.await_from_body(tables_read)) return;
    manifest.add_to(job_.account());

    const Room room{depot_.index, depot_.share};
    const std::int64_t fitting = std::clamp(depot_.pool.most_chunks(), held, end_);
    Fetch gap(gap_manifest, depot_.pool, room, held, keeps ? std::min(lowest, fitting) : held);
    Fetch main(manifest, depot_.pool, room, lowest,
               keeps && gap.end() == lowest ? std::max(lowest, fitting) : lowest);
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
    if (!whole || !keeps || !read_and_check(gap)) return;

    // They stay in the pool, up to the first that failed.
    if (!failed_.empty()) main.room().keep(std::max<std::int64_t>(0, *failed_.begin() - lowest));
    for (Fetch* part : {&gap, &main}) {
      if (prefix_->size() != part->first()) return;
      part->room().commit(*prefix_,
                          std::span(found_.keys).subspan(part->first(), part->room().chunks()));
    }
  }

  /// For chunks that go to no page, so that the host must check them. It keeps those before the
  /// first that fails, which is no fault of this load's. False if the job was cancelled.
  bool read_and_check(Fetch& gap) {
    if (gap.room().chunks() == 0) return true;
    gap.start();
    Shipment shipment(depot_.setting(), {}, std::span(found_.keys).subspan(gap.first()),
                      gap.room().records());
    HostCoder coder(depot_.pool);
    for (std::size_t layer = 0; layer < depot_.layout.layers.size(); ++layer) {
      if (!job_.await_from_body([&](Seconds patience) { return gap.arrived(layer, patience); }))
        return false;
      coder.load({shipment, layer, 0, shipment.chunks(), depot_.layout.layers[layer],
                  shipment.pages(), device::Stores::cached, job_.cancelled()});
      if (job_.cancelled()) return false;
    }
    gap.stop();
    std::vector<std::int64_t> bad;
    for (const std::int64_t chunk : shipment.failed()) bad.push_back(gap.first() + chunk);
    if (bad.empty()) return true;
    found_.below.drop(bad);
    gap.room().keep(bad.front() - gap.first());
    return true;
  }

  /// Loads what does not fit behind `main` through the pool's spare parts. One is read into while
  /// the other is moved, unless another load wants it. All this comes first, so that the model can
  /// follow the main pass layer by layer. False if the job was cancelled.
  bool overflow(const Manifest& manifest, Fetch& main) {
    std::array<std::unique_ptr<Spare>, 2> spares;
    std::int64_t next = main.end();
    const auto ask_for = [&](int part) -> const FairLock::Request& {
      spares[part] = std::make_unique<Spare>(depot_.spares[part]);
      return spares[part]->turn;
    };
    const auto start = [&](int part) {
      Spare& spare = *spares[part];
      spare.fetch = std::make_unique<Fetch>(
          manifest, depot_.pool, Room{spare.index.emplace(depot_.pool.spare(part))}, next,
          std::min(end_, next + depot_.pool.spare_chunks()));
      spare.fetch->start();
      next = spare.fetch->end();
    };
    for (int part = 0; spares[part] || next < end_; part = 1 - part) {
      // A load waits for a part only while it holds neither, so two loads cannot deadlock.
      if (!spares[part]) {
        if (!job_.await_turn(ask_for(part))) return false;
        start(part);
      }
      if (next == end_) {
        main.start();
      } else if (ask_for(1 - part).granted()) {
        start(1 - part);
      } else {
        spares[1 - part].reset();
      }
      Fetch& fetch = *spares[part]->fetch;
      if (!pass(fetch.first(), fetch.room().records(), arrival(fetch, false))) return false;
      spares[part].reset();
    }
    main.start();
    return true;
  }

  static Job::Pass arrival(const Fetch& fetch, bool last) {
    return {last, [&fetch](std::size_t layer, Seconds patience) {
              return fetch.arrived(layer, patience);
            }};
  }

  /// Moves `records`, which are those of the chunks from `first` on, in as many slices as needed.
  bool pass(std::int64_t first, const std::vector<Records>& records, const Job::Pass& how) {
    for (auto next = records.begin();;) {
      const std::int64_t count = std::min(records.end() - next, depot_.slice_chunks);
      const std::vector<Records> slice(next, next + count);
      Shipment shipment(depot_.setting(),
                        pages_.part(first - first_, count, depot_.layout.chunk_pages),
                        std::span(found_.keys).subspan(first), slice);
      next += count;
      const bool last = next == records.end();
      const bool whole = job_.move(depot_.mover, shipment, {how.last && last, how.arrived});
      for (const std::int64_t chunk : shipment.failed()) failed_.insert(first + chunk);
      if (last || !whole) return whole;
      first += count;
    }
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
