#include "kv/cache/tiers/remote.hpp"

#include <algorithm>
#include <iterator>
#include <set>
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

/// Values that are damaged, until this store has written them again. A server may refuse to erase.
class Shunned {
 public:
  void add(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    if (names_.size() >= kMost) names_.clear();
    names_.insert(name);
  }
  void remove(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    names_.erase(name);
  }
  bool has(const std::string& name) {
    const std::scoped_lock lock(mutex_);
    return names_.contains(name);
  }

 private:
  static constexpr std::size_t kMost = 1 << 16;
  std::mutex mutex_;
  std::set<std::string> names_;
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
    const auto request = request_to(Kind::erase);
    for (const std::int64_t chunk : chunks) request->items.push_back({names_[chunk - first_]});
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
  Remote(std::shared_ptr<RemoteQueue> queue, bool sealed, std::uint32_t newest_key,
         const KVStoreOptions::Log& log)
      : Tier({.name = "remote", .readers = RemoteQueue::kReaders, .sheds = true}, log),
        newest_key_(newest_key),
        prefix_(remote_prefix(sealed)),
        server_{{std::move(queue), *this, prefix_}} {}

  std::shared_ptr<const Holding> find(const Sequence& sequence, std::int64_t from) override {
    auto holding = std::make_shared<RemoteHolding>(server_, from);
    try {
      scan(sequence, from, [&](std::string name, ByteView bytes, const stored_chunk::Table& table) {
        // Another machine may have rotated its keys before this one.
        if (table.key_id > newest_key_) return false;
        holding->add(std::move(name), {bytes.begin(), bytes.end()});
        return true;
      });
    } catch (const Error& error) {
      fault(error.what());
    }
    return holding;
  }

  void write(const PooledChunks& source, Held& held) override {
    const Sequence& sequence = *source.sequence;
    if (!held) {
      held = 0;
      if (!scan(sequence, 0, [&](const auto&...) { return ++*held > 0; })) return;
    }
    while (*held < source.end() && !source.shed()) {
      const auto request = request_to(Kind::write);
      std::int64_t bytes = 0;
      for (auto chunk = *held; chunk < source.end() && bytes < kWriteBytes; ++chunk) {
        request->items.push_back(
            {name_of(sequence.keys[chunk]), bytes, stored_chunk::bytes_of(source, chunk)});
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
    }
  }

  /// Other machines may still want the values, and may write more of them.
  void clear() override {
    const std::scoped_lock lock(mutex_);
    generation_ = record::to_hex(record::random_key()).substr(0, 16) + ":";
  }

  void close() override { server_.breaker.close(); }

 private:
  static constexpr std::int64_t kWriteBytes = std::int64_t{1} << 20;

  std::string name_of(const Key& key) {
    const std::scoped_lock lock(mutex_);
    return prefix_ + generation_ + record::to_hex(key);
  }

  /// Gives `take` each chunk's name and table, until one is missing or it returns false. Most
  /// lookups miss early, so requests start small. False while the server is down.
  template <class Take>
  bool scan(const Sequence& sequence, std::int64_t from, const Take& take) {
    auto keys = std::span(sequence.keys).subspan(from);
    for (std::size_t most = 16; !keys.empty(); most = std::min<std::size_t>(4 * most, 1024)) {
      const std::size_t count = std::min(most, keys.size());
      // The last is asked for first, so that of these the server evicts the last first.
      const auto request = request_to(Kind::read);
      for (std::size_t i = count; i-- > 0;)
        request->items.push_back({name_of(keys[i]), 0, stored_chunk::table_bytes(sequence.format)});
      std::vector<std::vector<std::byte>> values(count);
      const auto keep = [&](std::size_t index, ByteView bytes) {
        values[count - 1 - index].assign(bytes.begin(), bytes.end());
      };
      if (!server_.breaker.run(request, keep)) return false;
      for (std::size_t i = 0; i < count; ++i) {
        const auto table = stored_chunk::read_table(sequence.format, keys[i], values[i]);
        if (!table && !values[i].empty()) fault("the server holds a value that is damaged");
        const std::string& name = request->items[count - 1 - i].name;
        if (!table || server_.shunned.has(name) || !take(name, values[i], *table)) return true;
      }
      keys = keys.subspan(count);
    }
    return true;
  }

  std::uint32_t newest_key_;
  std::string prefix_;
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

std::unique_ptr<Tier> open_remote(std::shared_ptr<RemoteQueue> queue, bool sealed,
                                  std::uint32_t newest_key, const KVStoreOptions::Log& log) {
  return std::make_unique<Remote>(std::move(queue), sealed, newest_key, log);
}

}  // namespace tokenferry::kv
