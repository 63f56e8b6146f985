#pragma once

#include <charconv>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "record/digest.hpp"

// All that the cache knows of what it holds. Chunks are numbered from the start of their prompt.
namespace tokenferry::kv {

using Key = record::Digest;

/// Bytes of the pool, or of a tier's files.
struct Extent {
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
};

/// Where each layer of a chunk is.
using Records = std::vector<Extent>;

inline std::int64_t bytes_of(const Records& records) {
  std::int64_t bytes = 0;
  for (const Extent extent : records) bytes += extent.bytes;
  return bytes;
}

/// The sizes that a client's chunks may have.
struct ChunkFormat {
  struct Bounds {
    std::int64_t least;
    std::int64_t most;
  };

  std::vector<Bounds> records;  ///< One for each layer.
  std::int64_t smallest = 0;    ///< Bounds on all records of a chunk together.
  std::int64_t largest = 0;
  bool sealed = false;         ///< If not, the lower tiers add a checksum to each record.
  std::int64_t raw_bytes = 0;  ///< The KV in a chunk, for the counts.
};

/// A prompt's chunks of one format, such as those of one layer group.
struct Series {
  static constexpr std::size_t kMost = 2048;  ///< In one prompt.

  ChunkFormat format;
  /// 0 for a *chain*, of which a restore needs every chunk before its stop. Otherwise a restore
  /// needs only so many, and the chunks are *loose*: each is held and evicted without the others.
  std::int64_t reach = 0;
  std::vector<std::int64_t> given{};  ///< The loose chunks that a write's client has, ascending.
};

/// A tenant as the audit log names it. 0 stands for one that is not known.
using Pseudonym = std::uint64_t;

/// From its 16 hexadecimal digits, and back.
inline Pseudonym pseudonym_of(std::string_view text) {
  Pseudonym pseudonym = 0;
  std::from_chars(text.begin(), text.end(), pseudonym, 16);
  return pseudonym;
}

inline std::string digits_of(Pseudonym pseudonym) {
  std::string text(16, '0');
  for (auto digit = text.rbegin(); pseudonym != 0; pseudonym /= 16)
    *digit++ = "0123456789abcdef"[pseudonym % 16];
  return text;
}

/// Nanoseconds by the one clock that all containers of a host share.
inline std::int64_t wall_time() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

struct Pool;

struct Prompt {
  std::vector<Key> keys;       ///< Those of the first series. `key_in` gives the others.
  std::vector<Series> series;  ///< The chains come first.
  std::string tenant;
  std::uint32_t newest_key = 0;  ///< The client cannot open what a higher key id has sealed.
  Pseudonym pseudonym = 0;
  std::int64_t begun = 0;  ///< The `wall_time` at which its save was called, or 0.
  // The next two are set by a server.
  std::vector<Key> names{};      ///< The client's keys, of which `keys` are labelled copies.
  std::shared_ptr<Pool> pool{};  ///< With the client's spare buffers.
};

/// Turns the first series' key into that of the same chunk in another series, and back.
inline Key key_in(Key key, std::size_t series) {
  key[0] ^= static_cast<std::byte>(series);
  key[1] ^= static_cast<std::byte>(series >> 8U);
  return key;
}

/// What a stored chunk is checked against, and known by on other hosts.
inline Key stored_name(const Prompt& prompt, std::size_t series, std::int64_t chunk) {
  return key_in((prompt.names.empty() ? prompt.keys : prompt.names)[chunk], series);
}

/// The end of a key in a server's cache, which says whose chunk it is: see `Labels`.
using Label = std::uint64_t;

inline Label label_of(const Key& key) {
  Label label = 0;
  std::memcpy(&label, &key[sizeof key - sizeof label], sizeof label);
  return label;
}

inline void set_label(Key& key, Label label) {
  std::memcpy(&key[sizeof key - sizeof label], &label, sizeof label);
}

struct Usage {
  std::int64_t chunks = 0;
  std::int64_t bytes = 0;
};
using Usages = std::unordered_map<Label, Usage>;

/// Whose chunks are to be erased.
struct DropOrder {
  Pseudonym tenant = 0;
  bool unattributed = false;  ///< Also those that do not name their tenant.
};

/// What a drop has done in the pool or in one tier.
struct Erasure {
  std::int64_t chunks = 0;
  std::int64_t bytes = 0;
  std::int64_t unattributed = 0;  ///< Chunks that stay, and that may be the tenant's.
  std::string failure{};          ///< Why some of the tenant's bytes may stay.

  void fail(std::string_view cause) { failure.append(failure.empty() ? "" : "; ").append(cause); }
};
using Erasures = std::map<std::string, Erasure>;

struct ChunkCounts {
  std::int64_t chunks = 0;
  std::int64_t stored_bytes = 0;
  std::int64_t leased = 0;
  std::int64_t refused = 0;
  std::int64_t evicted = 0;
  std::int64_t raw_bytes = 0;
};

}  // namespace tokenferry::kv
