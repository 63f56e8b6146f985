#include "kv/client/shared_cache.hpp"

#include <cstdio>
#include <utility>

#include "kv/client/shared_leases.hpp"
#include "record/format.hpp"

namespace tokenferry::kv {
namespace {

constexpr Seconds kBetweenPings{0.2};
/// Releases wait this long for a call to ride on, before they get a ping of their own.
constexpr Seconds kReleaseDelay{0.002};

std::uint32_t microseconds_of(Seconds patience) {
  return static_cast<std::uint32_t>(std::min(patience.count(), 1.0) * 1e6);
}

}  // namespace

SharedCache::SharedCache(SharedCacheOptions options)
    : options_(std::move(options)), entries_(std::make_shared<Entries>(releases_)) {
  check_socket_path("KVStore", options_.socket);
  // It is used again and again, and the program may change its folder.
  std::error_code ignored;
  if (const std::string whole = std::filesystem::absolute(options_.socket, ignored);
      !whole.empty() && whole.size() <= kMostSocketPathBytes) {
    options_.socket = whole;
  }
  require_range("KVStore", "the bytes of model", std::ssize(options_.model), 1,
                protocol::kMostModelBytes);
  if (options_.largest_chunk > 0)
    blank_ = options_.pin(std::make_shared<device::SharedMemory>(protocol::kBlankBytes));
  const auto origin = concat("KVStore: cache ", options_.socket, ": ");
  try {
    current_ = join();
  } catch (const Disconnected& error) {
    warn(concat("no server answers: ", error.what()));
  } catch (const AccessDenied& error) {
    throw AccessDenied(origin + error.what());
  } catch (const Error& error) {
    throw Error(origin + error.what());
  }
  keeper_ = std::thread([this] { keep_joined(); });
}

std::shared_ptr<SharedCache::Joined> SharedCache::join() {
  const protocol::Greeting greeting{.model = options_.model,
                                    .largest_chunk = options_.largest_chunk};
  // NOLINTNEXTLINE(modernize-make-shared): an aggregate that cannot be moved.
  std::shared_ptr<Joined> server(
      new Joined{{options_.socket, greeting, options_.timeout, releases_, stop_, silence_}});
  if (options_.largest_chunk == 0) return server;
  const auto memory = server->connection.map_memory();
  server->memory_bytes = memory->handle().bytes;
  server->pool = options_.pin(memory);
  return server;
}

void SharedCache::keep_joined() {
  for (auto server = current(); !stop_;) {
    try {
      if (!server) {
        server = join();
        warn({});
        const std::scoped_lock lock(mutex_);
        current_ = server;
      }
      releases_->await(kBetweenPings);
      std::this_thread::sleep_for(kReleaseDelay);
      server->connection.ping();
    } catch (const std::exception& error) {
      if (stop_) return;
      const bool absent = dynamic_cast<const Disconnected*>(&error) != nullptr;
      const char* kind = absent ? "no server answers: " : "cannot join the server: ";
      server ? lose(*server, error.what()) : warn(concat(kind, error.what()));
      server.reset();
      releases_->confirm(releases_->pending());
      releases_->await(kBetweenPings);
    }
  }
}

void SharedCache::leave() {
  stop_ = true;
  releases_->wake();
  if (keeper_.joinable()) keeper_.join();
  std::shared_ptr<Joined> last;
  const std::scoped_lock lock(mutex_);
  last.swap(current_);
}

std::shared_ptr<SharedCache::Joined> SharedCache::current() {
  const std::scoped_lock lock(mutex_);
  return current_;
}

template <class Call, class Check>
std::optional<typename Call::Reply> SharedCache::ask(Joined* server, const Call& call,
                                                     const Check& check) {
  if (server == nullptr) return std::nullopt;
  try {
    auto reply = server->connection.call(call);
    check(reply);
    return std::optional<typename Call::Reply>(std::in_place, std::move(reply));
  } catch (const protocol::Refused& error) {
    warn(concat("the server refused a call: ", std::string_view(error.what()).substr(0, 400)));
  } catch (const Disconnected& error) {
    lose(*server, error.what());
  }
  return std::nullopt;
}

template <class Call>
std::optional<typename Call::Reply> SharedCache::ask(Joined* server, const Call& call) {
  return ask(server, call, [](const auto& /*reply*/) {});
}

void SharedCache::lose(Joined& server, const std::string& cause) {
  {
    const std::scoped_lock lock(mutex_);
    if (!server.connection.give_up() || stop_) return;
    ++losses_;
    current_.reset();
  }
  warn(concat("lost the server: ", cause));
  releases_->wake();
}

void SharedCache::warn(const std::string& cause) {
  {
    const std::scoped_lock lock(mutex_);
    const auto kind = cause.substr(0, cause.find(':'));
    if (std::exchange(last_warning_, kind) == kind && !quiet_.passed()) return;
    quiet_ = Deadline(Seconds(60));
  }
  const auto line = concat("cache ", options_.socket, ": ",
                           cause.empty() ? "joined a server" : cause + " (it costs only misses)");
  if (options_.log) {
    options_.log(line);
  } else {
    std::fputs(concat("tokenferry: ", line, "\n").c_str(), stderr);
  }
}

protocol::Chunks SharedCache::chunks_of(const Prompt& prompt) {
  // Of a longer prompt, the server gets a prefix.
  const auto count = std::min({std::ssize(prompt.keys), protocol::kMostChunks,
                               protocol::kMostRecords / protocol::layers_of(prompt.series)});
  protocol::Chunks chunks{{prompt.keys.begin(), prompt.keys.begin() + count},
                          prompt.series,
                          digits_of(prompt.pseudonym),
                          prompt.newest_key};
  for (Series& series : chunks.series)
    series.given.erase(std::ranges::lower_bound(series.given, count), series.given.end());
  const auto salt = std::bit_cast<std::array<std::byte, 8>>(salt_.load());
  for (Key& key : chunks.keys)  // Behind the series, and before the label.
    for (std::size_t i = 0; i < salt.size(); ++i) key[2 + i] ^= salt[i];
  return chunks;
}

Cache::Prefix SharedCache::lookup(std::shared_ptr<const Prompt> prompt) {
  const auto server = current();
  const auto entry = std::make_shared<Entry>(
      Entry{.kind = Entry::Kind::lookup, .prompt = prompt, .salt = salt(), .origin = server});
  entry->known = true;
  const LeaseHandle lease = entries_->add(entry);
  const protocol::LookUp call{*lease, chunks_of(*prompt)};
  auto found = ask(server.get(), call, [&](const protocol::LookUp::Reply& reply) {
    protocol::check_found(reply, std::ssize(call.chunks.keys));
  });
  if (!found) return {lease};
  return {lease, found->pooled, found->held, std::move(found->stops),
          std::move(found->pooled_stops)};
}

LeaseHandle SharedCache::open_read(LeaseId lookup, std::size_t series, std::int64_t first,
                                   std::int64_t end) {
  const auto [found, handle] = entries_->find(lookup);
  if (!handle || found->salt != salt()) return nullptr;
  return entries_->add(std::make_shared<Entry>(Entry{.kind = Entry::Kind::read,
                                                     .prompt = found->prompt,
                                                     .origin = found->origin,
                                                     .lookup = handle,
                                                     .series = series,
                                                     .first = first,
                                                     .end = end}));
}

LeaseHandle SharedCache::open_write(std::shared_ptr<const Prompt> prompt,
                                    OnWritten /*on_written*/) {
  const std::int64_t end = std::ssize(prompt->keys);
  return entries_->add(std::make_shared<Entry>(Entry{
      .kind = Entry::Kind::write, .prompt = std::move(prompt), .origin = current(), .end = end}));
}

std::int64_t SharedCache::pin(std::shared_ptr<const Prompt> prompt, Seconds time) {
  check_pin_time(time);
  const protocol::Pin call{chunks_of(*prompt),
                           std::chrono::ceil<std::chrono::microseconds>(time).count()};
  const auto check = [&](std::int64_t pinned) {
    protocol::check_pinned(pinned, std::ssize(call.chunks.keys));
  };
  return ask(current().get(), call, check).value_or(0);
}

const PinnedPool& SharedCache::bind(std::span<const LeaseHandle> leases) {
  const auto server = transfer(*leases.front())->origin.lock();
  for (const LeaseHandle& lease : leases) {
    const auto entry = transfer(*lease);
    entry->bound = server;
    entry->known = true;
    const auto lookup = std::exchange(entry->lookup, nullptr);
    entry->failed =
        lookup ? !ask(server.get(),
                      protocol::OpenRead{*lease, *lookup, entry->series, entry->first, entry->end})
               : !ask(server.get(),
                      protocol::OpenWrite{*lease, chunks_of(*entry->prompt), entry->prompt->begun});
  }
  return server ? *server->pool : *blank_;
}

std::shared_ptr<SharedCache::Entry> SharedCache::transfer(LeaseId lease) {
  auto entry = entries_->find(lease).first;
  if (!entry || entry->kind == Entry::Kind::lookup)
    refuse("cache", "the lease must be a read's or a write's, got ", lease);
  return entry;
}

// Only the server's `end` shows that a read's lease has lasted for all that the client has read.
std::optional<Step> SharedCache::next(LeaseId lease, Seconds patience) {
  const auto entry = transfer(lease);
  auto step = ask(entry->server(), protocol::Next{lease, microseconds_of(patience)},
                  [&](const std::optional<Step>& reply) {
                    if (reply) entry->accept(*reply);
                  });
  if (!step) {
    entry->failed = true;
    step = step_alone(*entry);
  }
  return std::move(*step);
}

Step SharedCache::step_alone(Entry& entry) {
  if (entry.kind == Entry::Kind::write || std::exchange(entry.blank_given, true)) return {};
  const auto kind = entry.last_given ? Step::Kind::partial : Step::Kind::last;
  const Extent blank{entry.bound ? entry.bound->connection.welcome().capacity : 0,
                     sizeof(record::Header)};
  const Series& series = entry.prompt->series[entry.series];
  const std::int64_t count = entry.end - entry.first;
  Step step{.kind = kind,
            .first = series.reach > 0 ? 0 : entry.first,
            .end = series.reach > 0 ? count : entry.end,
            .records = std::vector(count, Records(series.format.records.size(), blank)),
            .series = entry.series};
  for (auto chunk = entry.first; series.reach > 0 && chunk < entry.end; ++chunk)
    step.chunks.push_back(chunk);
  return step;
}

bool SharedCache::arrived(LeaseId lease, std::size_t layer, Seconds patience) {
  const auto entry = transfer(lease);
  const auto there =
      ask(entry->server(),
          protocol::Arrived{lease, static_cast<std::uint32_t>(layer), microseconds_of(patience)});
  entry->failed = !there.has_value();
  return there.value_or(true);  // The next step then overwrites what this one moves.
}

std::vector<Extent> SharedCache::allocate(LeaseId lease, std::int64_t first,
                                          std::span<const std::uint32_t> sizes) {
  const auto entry = transfer(lease);
  auto room = ask(entry->server(), protocol::Allocate{lease, first, {sizes.begin(), sizes.end()}},
                  [&](const std::vector<Extent>& reply) { entry->bounds().check(reply, sizes); });
  entry->failed = !room;
  return std::move(room).value_or(std::vector<Extent>());
}

void SharedCache::shrink(LeaseId lease, std::int64_t end) {
  const auto entry = transfer(lease);
  entry->failed = !ask(entry->server(), protocol::Shrink{lease, end});
}

Cache::Outcome SharedCache::finish(LeaseId lease, std::span<const std::int64_t> failed) {
  const auto entry = transfer(lease);
  if (auto outcome =
          ask(entry->server(), protocol::Finish{lease, {failed.begin(), failed.end()}})) {
    entry->known = false;
    outcome->added = std::clamp<std::int64_t>(outcome->added, 0, protocol::kMostRecords);
    return std::move(*outcome);
  }
  if (entry->kind == Entry::Kind::write && entry->end > 0) {
    ++losses_;
    skipped_ += entry->end;
  }
  return {.unavailable = true};
}

// As in `Tiers::flush`, a loss counts as reported only for calls that begin after this has ended.
bool SharedCache::flush(const char* /*operation*/) {
  const std::int64_t reported = reported_losses_;
  const auto server = current();
  const std::int64_t reported_of_tiers = server ? server->reported_losses.load() : 0;
  const auto of_tiers = ask(server.get(), protocol::Flush{});
  if (of_tiers) server->reported_losses = *of_tiers;
  const std::int64_t losses = losses_;
  reported_losses_ = losses;
  return of_tiers == reported_of_tiers && losses == reported;
}

void SharedCache::clear(const char* /*operation*/) {
  salt_ = label_of(record::random_key());
  skipped_ = 0;
  ask(current().get(), protocol::ResetCounts{});
}

void SharedCache::close(const char* operation) {
  if (options_.largest_chunk > 0) flush(operation);
  leave();
  blank_.reset();
}

SharedCache::State SharedCache::state() {
  const auto server = current();
  const auto reply = ask(server.get(), protocol::Stats{});
  const std::scoped_lock lock(mutex_);
  State state{.stats = {{}, tiers_}};
  if (reply) {
    state = {true, server->pool && server->pool->pinned(), server->connection.welcome().capacity,
             *reply};
    tiers_ = state.stats.tiers;
    for (auto& [name, tier] : tiers_) tier = {};
  }
  state.stats.pool.refused =
      std::clamp<std::int64_t>(state.stats.pool.refused, 0, 1LL << 62) + skipped_;
  return state;
}

}  // namespace tokenferry::kv
