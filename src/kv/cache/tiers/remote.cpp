#include "kv/cache/tiers/remote.hpp"

#include <algorithm>
#include <iterator>
#include <map>
#include <sstream>
#include <utility>

#include "kv/cache/tiers/remote_breaker.hpp"

namespace tokenferry::kv {
namespace {

using Kind = RemoteRequest::Kind;

std::shared_ptr<RemoteRequest> request_to(Kind kind) {
  auto request = std::make_shared<RemoteRequest>();
  request->kind = kind;
  return request;
}

/// Values that are damaged, and that the server has not erased. Another store may write one again,
/// so it is shunned only until it is seen to be gone, and never for long.
class Shunned {
 public:
  void add(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    if (names_.size() >= kMost) names_.clear();
    names_.insert_or_assign(name, Deadline(kLongest));
  }
  void remove(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    names_.erase(name);
  }
  bool has(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    const auto found = names_.find(name);
    return found != names_.end() && !found->second.passed();
  }

 private:
  static constexpr std::size_t kMost = 1 << 16;
  static constexpr Seconds kLongest{60};
  std::mutex mutex_;
  std::map<std::string, Deadline> names_;
};

/// What a remote tier and its holdings share.
struct Server {
  RemoteBreaker breaker;
  Shunned shunned{};
};

class RemoteHolding final : public Holding {
 public:
  RemoteHolding(Server& server, std::int64_t first) : server_(server), first_(first) {}

  void add(std::string name, std::vector<std::byte> table) {
    names_.push_back(std::move(name));
    tables_.push_back(std::move(table));
  }

  [[nodiscard]] std::int64_t end() const override { return first_ + std::ssize(names_); }

  void read(std::span<const Range> ranges, const Sink& sink) const override {
    if (ranges.front().offset == 0) {  // The tables came with the lookup.
      for (std::size_t i = 0; i < ranges.size(); ++i) sink(i, tables_[ranges[i].chunk - first_]);
      return;
    }
    const auto request = request_to(Kind::read);
    for (const Range& range : ranges)
      request->items.push_back({names_[range.chunk - first_], range.offset, range.bytes});
    unreached_ += 1;
    if (server_.breaker.run(request, sink)) unreached_ -= 1;
  }

  void drop(std::span<const std::int64_t> chunks) const override {
    if (unreached_ > 0) return;  // The values may be sound, and other machines may want them.
    // A value that the server has evicted is not damaged, and another store may soon write it.
    const auto probe = request_to(Kind::read);
    for (const std::int64_t chunk : chunks) probe->items.push_back({names_[chunk - first_], 0, 1});
    const auto request = request_to(Kind::erase);
    const auto note = [&](std::size_t index, ByteView bytes) {
      if (!bytes.empty()) request->items.push_back({probe->items[index].name});
    };
    if (!server_.breaker.run(probe, note) || request->items.empty()) return;
    for (const auto& item : request->items) server_.shunned.add(item.name);
    if (!server_.breaker.run(request)) return;
    for (const auto& item : request->items) server_.shunned.remove(item.name);
  }

 private:
  Server& server_;
  std::int64_t first_;
  std::vector<std::string> names_;
  std::vector<std::vector<std::byte>> tables_;
  mutable std::atomic<std::int64_t> unreached_ = 0;  // Reads that got no answer.
};

class Remote final : public Tier {
 public:
  Remote(const std::shared_ptr<RemoteQueue>& queue, const KVStoreOptions::Log& log)
      : Tier({.name = "remote", .readers = RemoteQueue::kReaders, .sheds = true}, log),
        queue_(queue),
        server_{{queue, *this, remote_prefix(queue->sealed)}} {}

  std::shared_ptr<const Holding> find(const Sequence& sequence, std::int64_t from) override {
    auto holding = std::make_shared<RemoteHolding>(server_, from);
    try {
      scan(sequence, from, [&](Value& value) { return take(value, *holding); });
    } catch (const Error& error) {
      fault(error.what());
    }
    return holding;
  }

  std::shared_ptr<const Holding> pick(std::span<const Key> keys, std::span<const Sought> sought,
                                      std::vector<bool>& held) override {
    auto holding = std::make_shared<RemoteHolding>(server_, 0);
    held.assign(keys.size(), false);
    try {
      ask(sought, kMostAsked, [&](std::size_t index, Value& value) {
        held[index] = take(value, *holding);
        return true;
      });
    } catch (const Error& error) {
      fault(error.what());
    }
    return holding;
  }

  void write(const PooledChunks& source, Held& held) override {
    const Sequence& sequence = *source.sequence;
    std::vector<bool> has(sequence.keys.size());  // Loose chunks behind the first that it lacks.
    const auto skip_held = [&] {
      while (*held < std::ssize(has) && has[*held]) ++*held;
    };
    if (sequence.loose()) {
      const std::int64_t from = held.emplace(held.value_or(0));
      const auto note = [&](std::size_t index, const Value& value) {
        has[from + index] = value.table.has_value();
        return true;
      };
      if (!ask(sought_of(sequence, from), kMostAsked, note)) return;
    } else if (!held) {
      held = 0;
      if (!scan(sequence, 0, [&](const Value& value) { return value.table && ++*held > 0; }))
        return;
    }
    for (skip_held(); *held < source.end() && !source.shed(); skip_held()) {
      const auto request = request_to(Kind::write);
      std::int64_t bytes = 0;
      for (auto chunk = *held; chunk < source.end() && !has[chunk] && bytes < kWriteBytes;
           ++chunk) {
        request->items.push_back({name_of(sequence.name(chunk), sequence.format), bytes,
                                  stored_chunk::bytes_of(source, chunk)});
        bytes += request->items.back().bytes;
      }
      // A client that missed its deadline may still be sending the last one.
      if (!buffer_ || buffer_bytes_ < bytes) {
        buffer_bytes_ = kWriteBytes + stored_chunk::largest(sequence.format);
        buffer_ = std::make_shared_for_overwrite<std::byte[]>(buffer_bytes_);
      }
      request->data = std::move(buffer_);
      for (std::int64_t i = 0; i < std::ssize(request->items); ++i)
        stored_chunk::write(source, *held + i, &request->data[request->items[i].offset]);
      if (!server_.breaker.run(request)) return;
      for (const auto& item : request->items) server_.shunned.remove(item.name);
      buffer_ = request->data;
      *held += std::ssize(request->items);
      written += std::ssize(request->items);
      written_bytes += bytes;
    }
  }

  /// Other machines may still want the values, and may write more of them.
  void clear() override {
    const std::scoped_lock lock(mutex_);
    generation_ = record::to_hex(record::random_key()).substr(0, 16) + ":";
  }

  /// A value's name does not say whose it is, so this reads the start of every value.
  void drop(const DropOrder& order, Erasure& erasure) override {
    buffer_.reset();
    std::string position;
    do {
      std::istringstream lines(fetch(Kind::list, {{position}}).front());
      std::getline(lines, position);
      std::vector<RemoteRequest::Item> listed;
      for (std::string name; std::getline(lines, name);)
        listed.push_back({name, 0, stored_chunk::kNamingBytes});
      const auto starts = fetch(Kind::read, listed);
      std::vector<RemoteRequest::Item> chosen;
      for (std::size_t i = 0; i < listed.size(); ++i) {
        if (starts[i].empty()) continue;
        const Pseudonym tenant =
            stored_chunk::tenant_of(std::as_bytes(std::span(starts[i]))).value_or(0);
        if (tenant == order.tenant || (tenant == 0 && order.unattributed)) {
          chosen.push_back({listed[i].name});
        } else if (tenant == 0) {
          ++erasure.unattributed;
        }
      }
      const auto sizes = fetch(Kind::measure, chosen);
      fetch(Kind::erase, chosen);
      erasure.chunks += std::ssize(chosen);
      for (const std::string& size : sizes) erasure.bytes += std::stoll(size);
    } while (!position.empty());
  }

  void close() override { server_.breaker.close(); }

 private:
  static constexpr std::int64_t kWriteBytes = std::int64_t{1} << 20;
  static constexpr std::size_t kMostAsked = 1024;

  /// The start of a value on the server.
  struct Value {
    std::string name;
    std::vector<std::byte> bytes{};
    std::optional<stored_chunk::Table> table{};  ///< Empty if it is missing or damaged.
    std::uint32_t newest_key = 0;
  };

  /// What the server gives for each item. It is asked even while it is held to be down.
  std::vector<std::string> fetch(Kind kind, std::vector<RemoteRequest::Item> items) {
    std::vector<std::string> replies(items.size());
    const auto request = request_to(kind);
    request->items = std::move(items);
    request->renews = false;
    const auto keep = [&](std::size_t index, ByteView bytes) {
      replies[index].assign(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    };
    if (!replies.empty() && !queue_->run(request, keep, [] { return false; }))
      throw Error("the store is closed");
    return replies;
  }

  static bool take(Value& value, RemoteHolding& holding) {
    // Another machine may have rotated its keys before this one.
    if (!value.table || value.table->key_id > value.newest_key) return false;
    holding.add(std::move(value.name), std::move(value.bytes));
    return true;
  }

  static std::vector<Sought> sought_of(const Sequence& sequence, std::int64_t from) {
    std::vector<Sought> sought;
    for (; from < std::ssize(sequence.keys); ++from)
      sought.push_back({sequence.name(from), &sequence.format, sequence.prompt->newest_key});
    return sought;
  }

  std::string name_of(const Key& key, const ChunkFormat& format) {
    const std::scoped_lock lock(mutex_);
    return remote_prefix(format.sealed) + generation_ + record::to_hex(key);
  }

  /// As `ask`, for a chain from chunk `from` on. Most lookups miss early, so requests start small.
  template <class Visit>
  bool scan(const Sequence& sequence, std::int64_t from, const Visit& visit) {
    return ask(sought_of(sequence, from), 16,
               [&](std::size_t /*index*/, Value& value) { return visit(value); });
  }

  /// Gives `visit` each key's index and value, until it returns false. The first request is for
  /// `most` keys. False while the server is down.
  template <class Visit>
  bool ask(std::span<const Sought> sought, std::size_t most, const Visit& visit) {
    for (std::size_t first = 0; first < sought.size(); most = std::min(4 * most, kMostAsked)) {
      const std::size_t count = std::min(most, sought.size() - first);
      // The last is asked for first, so that of these the server evicts the last first.
      const auto request = request_to(Kind::read);
      std::vector<Value> values(count);
      for (std::size_t i = count; i-- > 0;) {
        const auto& [name, format, newest_key] = sought[first + i];
        values[i] = {.name = name_of(name, *format), .newest_key = newest_key};
        request->items.push_back({values[i].name, 0, stored_chunk::table_bytes(*format)});
      }
      const auto keep = [&](std::size_t index, ByteView bytes) {
        values[count - 1 - index].bytes.assign(bytes.begin(), bytes.end());
      };
      if (!server_.breaker.run(request, keep)) return false;
      for (Value& value : values) {
        value.table =
            stored_chunk::read_table(*sought[first].format, sought[first].name, value.bytes);
        if (!value.table && !value.bytes.empty()) fault("the server holds a value that is damaged");
        if (value.bytes.empty()) server_.shunned.remove(value.name);
        if (server_.shunned.has(value.name)) value.table.reset();
        if (!visit(first++, value)) return true;
      }
    }
    return true;
  }

  std::shared_ptr<RemoteQueue> queue_;
  Server server_;
  std::mutex mutex_;
  std::string generation_;
  std::shared_ptr<std::byte[]> buffer_;
  std::int64_t buffer_bytes_ = 0;
};

}  // namespace

const char* remote_prefix(bool sealed) {
  return sealed ? "tokenferry:1:sealed:" : "tokenferry:1:plain:";
}

std::unique_ptr<Tier> open_remote(const std::shared_ptr<RemoteQueue>& queue,
                                  const KVStoreOptions::Log& log) {
  return std::make_unique<Remote>(queue, log);
}

}  // namespace tokenferry::kv
