#include "kv/cache/server/session.hpp"

#include <algorithm>
#include <utility>

#include "kv/cache/pool.hpp"

namespace tokenferry::kv {
namespace {

constexpr const char* kCall = "cache";
/// The chunks and layers of all of a client's leases, each of which costs the server some bytes.
constexpr std::int64_t kMostWeight = 1 << 22;

Seconds patience_of(std::uint32_t microseconds) {
  return std::chrono::microseconds(std::min<std::uint32_t>(microseconds, 20'000));
}

}  // namespace

/// Keeps its label's meaning for as long as a tier may write it.
struct Session::LabelledPrompt : Prompt {
  std::shared_ptr<const Labels::Meaning> meaning;
};

struct Session::Entry {
  enum class Kind : std::uint8_t { lookup, read, write };

  /// What the client has allocated for one chunk of a write's step.
  struct Filled {
    std::size_t layers = 0;
    std::int64_t bytes = 0;  ///< Of the pool, and not of a spare buffer.
  };

  explicit Entry(Session& session) : session(session) {}
  Entry(const Entry&) = delete;
  Entry& operator=(const Entry&) = delete;
  ~Entry() { keep_chunks(0); }

  void count(std::int64_t bytes) const {
    session.reserved_bytes_ += bytes;
    session.served_.reserved_bytes += bytes;
  }
  void keep_chunks(std::int64_t chunks) {
    for (; std::ssize(filled) > chunks; filled.pop_back()) count(-filled.back().bytes);
  }
  [[nodiscard]] std::int64_t weight() const {
    return (std::ssize(prompt->keys) * std::ssize(prompt->series)) +
           protocol::layers_of(prompt->series);
  }
  [[nodiscard]] const ChunkFormat& format() const { return prompt->series[series].format; }

  Session& session;
  Kind kind = Kind::lookup;
  std::shared_ptr<const LabelledPrompt> prompt;
  LeaseHandle lease;
  std::int64_t end = 0;  ///< Of the chunks that a read may touch.
  std::mutex driving;    ///< For the rest.
  bool exhausted = false;
  bool finished = false;
  std::size_t series = 0;  ///< Of a read, or of a write's step.
  bool in_pool = false;
  std::optional<std::int64_t> step_first;  ///< While a write has room to fill.
  std::vector<Filled> filled;
};

struct Session::Driven {
  Entry* operator->() const { return entry.get(); }

  std::shared_ptr<Entry> entry;
  std::unique_lock<std::mutex> lock;
};

Session::Session(Served& served, const protocol::Greeting& greeting)
    : served_(served),
      model_(greeting.model),
      largest_chunk_(greeting.largest_chunk),
      earlier_losses_(served.cache.losses()),
      baseline_(served.cache.stats()) {
  require_range(kCall, "the bytes of a model's name", std::ssize(model_),
                largest_chunk_ > 0 ? 1 : 0, protocol::kMostModelBytes);
  if (largest_chunk_ < 0 || largest_chunk_ > std::min(served.capacity / 2, served.largest_chunk)) {
    refuse(kCall, "the server's pool must hold two chunks and its disk one, but a chunk may take ",
           largest_chunk_, " bytes; raise its capacity, or lower chunk_tokens");
  }
  pool_ = std::make_shared<Pool>(served.cache.memory(), largest_chunk_, !baseline_.tiers.empty(),
                                 protocol::kBlankBytes);
  served_.clients += model_.empty() ? 0 : 1;
}

Session::~Session() { end(true); }

protocol::Welcome Session::welcome() const {
  return {served_.capacity, pool_->own ? pool_->own->handle().bytes : 0};
}

std::vector<int> Session::files() const {
  if (!pool_->own) return {};
  return {pool_->memory->handle().descriptor, pool_->own->handle().descriptor};
}

Session::Answer Session::answer(std::span<const std::byte> message) {
  ++requests_;
  auto request = protocol::decode_request(message);
  release(request.released);
  const auto answer = [&]<class Call>(Call& call) {
    Answer given{Encoder::of(protocol::Status::done, serve(call))};
    if constexpr (requires { call.lease; } &&
                  (requires { call.chunks; } || requires { call.lookup; }))
      given.opened = call.lease;
    return given;
  };
  try {
    return std::visit(answer, request.call);
  } catch (const Error& error) {
    return {Encoder::of(protocol::Status::refused, std::string(error.what()))};
  }
}

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): one of a set of overloads.
protocol::Nothing Session::serve(const protocol::Ping& /*call*/) { return {}; }

protocol::LookUp::Reply Session::serve(protocol::LookUp& call) {
  auto entry = entry_for(std::move(call.chunks));
  auto found = served_.cache.lookup(entry->prompt);
  entry->lease = std::move(found.lease);
  add(call.lease, std::move(entry));
  return {found.pooled, found.held, std::move(found.stops), std::move(found.pooled_stops)};
}

protocol::Nothing Session::serve(const protocol::OpenRead& call) {
  const auto lookup = find(call.lookup);
  if (lookup->kind != Entry::Kind::lookup) refuse(kCall, "lease ", call.lookup, " is no lookup");
  begin_transfer(*lookup);
  auto entry = std::make_shared<Entry>(*this);
  entry->kind = Entry::Kind::read;
  entry->prompt = lookup->prompt;
  // The cache refuses chunks that the lookup has not found.
  entry->lease = served_.cache.open_read(*lookup->lease, call.series, call.first, call.end);
  if (!entry->lease) refuse(kCall, "a hit is from before its tenant was dropped");
  entry->series = call.series;
  entry->end = call.end - (entry->prompt->series[call.series].reach > 0 ? call.first : 0);
  add(call.lease, std::move(entry));
  return {};
}

protocol::Nothing Session::serve(protocol::OpenWrite& call) {
  auto entry = entry_for(std::move(call.chunks), call.begun);
  begin_transfer(*entry);
  entry->kind = Entry::Kind::write;
  entry->lease = served_.cache.open_write(entry->prompt, {});
  if (!entry->lease)
    refuse(kCall, "a save began before this server did, or before the end of its tenant's drop");
  add(call.lease, std::move(entry));
  return {};
}

std::optional<Step> Session::serve(const protocol::Next& call) {
  const Driven driven = drive(call.lease);
  if (driven->exhausted) refuse(kCall, "lease ", call.lease, " has had its last step");
  const std::size_t layers = driven->format().records.size();
  if (std::ranges::any_of(driven->filled, [&](auto chunk) { return chunk.layers < layers; }))
    refuse(kCall, "each chunk of a step must have room for all of its ", layers, " layers");
  driven->keep_chunks(0);
  driven->step_first.reset();
  auto step = served_.cache.next(*driven->lease, patience_of(call.microseconds));
  if (!step) return step;
  driven->exhausted = step->kind == Step::Kind::end;
  if (driven->kind == Entry::Kind::write && !driven->exhausted) {
    driven->series = step->series;
    driven->in_pool = !step->spare;
    driven->step_first = step->first;
    driven->filled.resize(step->end - step->first);
  }
  return step;
}

bool Session::serve(const protocol::Arrived& call) {
  const Driven driven = drive(call.lease);
  require_range<std::size_t>(kCall, "the layer", call.layer, 0,
                             driven->format().records.size() - 1);
  return served_.cache.arrived(*driven->lease, call.layer, patience_of(call.microseconds));
}

std::vector<Extent> Session::serve(const protocol::Allocate& call) {
  const Driven driven = drive(call.lease);
  if (!driven->step_first) refuse(kCall, "only a write's step has room to fill");
  const std::int64_t first = *driven->step_first;
  require_range(kCall, "the first chunk to allocate", call.first, first,
                first + std::ssize(driven->filled) - std::ssize(call.sizes));
  const auto chunks = std::span(driven->filled).subspan(call.first - first, call.sizes.size());
  for (std::size_t i = 0; i < chunks.size(); ++i) {
    if (!protocol::allows(driven->format(), chunks[i].layers, call.sizes[i]))
      refuse(kCall, "layer ", chunks[i].layers, " has no record of ", call.sizes[i], " bytes");
  }
  const bool in_pool = driven->in_pool;
  std::size_t count = 0;
  for (auto left = (served_.capacity / 2) - reserved_bytes_; count < chunks.size(); ++count) {
    left -= call.sizes[count];
    if (in_pool && left < 0) break;
  }
  auto room = served_.cache.allocate(*driven->lease, call.first, {call.sizes.data(), count});
  for (std::size_t i = 0; i < room.size(); ++i) {
    ++chunks[i].layers;
    if (!in_pool) continue;
    chunks[i].bytes += room[i].bytes;
    driven->count(room[i].bytes);
  }
  return room;
}

protocol::Nothing Session::serve(const protocol::Shrink& call) {
  const Driven driven = drive(call.lease);
  if (!driven->step_first) refuse(kCall, "only a write's step has room to give up");
  const std::int64_t first = *driven->step_first;
  require_range(kCall, "a step's new end", call.end, first, first + std::ssize(driven->filled));
  served_.cache.shrink(*driven->lease, call.end);
  driven->keep_chunks(call.end - first);
  return {};
}

Cache::Outcome Session::serve(const protocol::Finish& call) {
  const Driven driven = drive(call.lease);
  std::int64_t least = 0;
  for (const std::int64_t chunk : call.failed) {
    require_range(kCall, "a chunk that failed", chunk, least, driven->end - 1);
    least = chunk + 1;
  }
  driven->finished = true;
  auto outcome = served_.cache.finish(*driven->lease, call.failed);
  release({&call.lease, 1});
  return outcome;
}

std::int64_t Session::serve(const protocol::Flush& /*call*/) {
  served_.cache.flush("flush");
  served_.labels.save(served_.timeout);
  return served_.cache.losses() - earlier_losses_;
}

protocol::Nothing Session::serve(const protocol::ResetCounts& /*call*/) {
  const std::scoped_lock lock(mutex_);
  baseline_ = served_.cache.stats();
  return {};
}

Cache::Stats Session::serve(const protocol::Stats& /*call*/) {
  const std::scoped_lock lock(mutex_);
  auto stats = served_.cache.stats();
  stats.pool.refused -= baseline_.pool.refused;
  stats.pool.evicted -= baseline_.pool.evicted;
  for (auto& [name, tier] : stats.tiers) {
    for (const auto counter :
         {&TierStats::evicted_chunks, &TierStats::written_chunks, &TierStats::unwritten_chunks,
          &TierStats::loaded_chunks, &TierStats::errors}) {
      tier.*counter = std::max<std::int64_t>(0, tier.*counter - baseline_.tiers[name].*counter);
    }
  }
  return stats;
}

protocol::Report::Reply Session::serve(const protocol::Report& /*call*/) {
  return served_.report();
}

std::int64_t Session::serve(protocol::Pin& call) {
  return served_.cache.pin(entry_for(std::move(call.chunks))->prompt,
                           std::chrono::microseconds(call.microseconds));
}

Erasures Session::serve(const protocol::Drop& call) {
  if (!protocol::is_pseudonym(call.tenant))
    refuse(kCall, "a tenant must be given as a pseudonym of 16 hexadecimal digits");
  auto all = served_.cache.drop({pseudonym_of(call.tenant), call.unattributed});
  std::string line = concat("dropped tenant ", call.tenant);
  for (const auto& [tier, one] : all) {
    const bool whole = one.failure.empty() && one.unattributed == 0;
    line += concat("; ", tier, ": ", one.chunks, " chunks", whole ? "" : ", incomplete");
  }
  served_.log(line);
  return all;
}

std::shared_ptr<Session::Entry> Session::entry_for(protocol::Chunks chunks, std::int64_t begun) {
  protocol::check_chunks(chunks);
  if (model_.empty()) refuse(kCall, "a client that names no model has no chunks");
  for (const Series& series : chunks.series) {
    require_range(kCall, "a chunk's size", series.format.largest, 1,
                  largest_chunk_ > 0 ? largest_chunk_ : protocol::kMostChunkBytes);
  }
  auto prompt = std::make_shared<LabelledPrompt>();
  prompt->meaning = served_.labels.take(model_, chunks);
  prompt->keys.reserve(chunks.keys.size());
  for (const Key& key : chunks.keys)
    prompt->keys.push_back(Labels::labelled(key, *prompt->meaning));
  prompt->names = std::move(chunks.keys);
  prompt->series = std::move(chunks.series);
  prompt->pseudonym = pseudonym_of(chunks.tenant);
  prompt->begun = begun;
  prompt->tenant = std::move(chunks.tenant);
  prompt->newest_key = chunks.newest_key;
  prompt->pool = pool_;
  auto entry = std::make_shared<Entry>(*this);
  entry->prompt = std::move(prompt);
  return entry;
}

void Session::begin_transfer(const Entry& entry) {
  if (largest_chunk_ == 0) refuse(kCall, "a client without the pool can only look up");
  served_.labels.use(*entry.prompt->meaning, entry.prompt->newest_key);
}

void Session::add(LeaseId lease, std::shared_ptr<Entry> entry) {
  const std::scoped_lock lock(mutex_);
  if (ended_) refuse(kCall, "the session has ended");
  if (entries_.contains(lease)) refuse(kCall, "lease ", lease, " exists");
  if (std::ssize(entries_) >= protocol::kMostLeases || weight_ + entry->weight() > kMostWeight) {
    refuse(kCall, "a client may hold ", protocol::kMostLeases, " hits and transfers, of ",
           kMostWeight, " chunks and layers in all; release some hits");
  }
  weight_ += entry->weight();
  entries_.emplace(lease, std::move(entry));
}

std::shared_ptr<Session::Entry> Session::find(LeaseId lease) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(lease);
  if (found == entries_.end())
    refuse(kCall, "lease ", lease, " is unknown, or was ended while the client did not answer");
  return found->second;
}

Session::Driven Session::drive(LeaseId lease) {
  Driven driven{find(lease), {}};
  driven.lock = std::unique_lock(driven->driving);
  if (driven->kind == Entry::Kind::lookup)
    refuse(kCall, "the lease must be a read's or a write's, got ", lease);
  if (driven->finished)
    refuse(kCall, "lease ", lease, " is finished, or was ended while the client did not answer");
  return driven;
}

// Entries end under the lock, so a call that names a released lease again waits for its end.
void Session::release(std::span<const LeaseId> leases) {
  const std::scoped_lock lock(mutex_);
  for (const LeaseId lease : leases) {
    if (const auto node = entries_.extract(lease)) weight_ -= node.mapped()->weight();
  }
}

template <class Chosen>
std::int64_t Session::remove_if(const Chosen& chosen) {
  return std::erase_if(entries_, [&](const auto& entry) {
    const bool goes = chosen(*entry.second);
    if (goes) weight_ -= entry.second->weight();
    return goes;
  });
}

std::int64_t Session::revoke() {
  std::unique_lock lock(mutex_);
  auto ended = remove_if([](const Entry& entry) { return entry.kind != Entry::Kind::write; });
  const auto writes = entries_;
  lock.unlock();  // A call that drives an entry may take this lock.
  for (const auto& [lease, write] : writes) {
    const std::scoped_lock driving(write->driving);
    if (std::exchange(write->finished, true)) continue;
    served_.cache.finish(*write->lease, {});
    ++ended;
  }
  return ended;
}

bool Session::end(bool with_writes) {
  std::unique_lock lock(mutex_);
  if (!std::exchange(ended_, true)) served_.clients -= model_.empty() ? 0 : 1;
  lock.unlock();
  revoke();
  lock.lock();
  remove_if([&](const Entry& /*write*/) { return with_writes; });
  return entries_.empty();
}

}  // namespace tokenferry::kv
