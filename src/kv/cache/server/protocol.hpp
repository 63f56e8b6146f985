#pragma once

#include <variant>

#include "kv/cache/cache.hpp"
#include "kv/cache/server/encoding.hpp"

// What a cache server and its clients say to each other; docs/reference/formats.md is the
// specification. The calls are those of `Cache`, and the client chooses the lease ids.
namespace tokenferry::kv {

template <>
inline constexpr int kMembers<ChunkFormat> = 5;
template <>
inline constexpr int kMembers<Series> = 3;
template <>
inline constexpr int kMembers<ChunkCounts> = 6;
template <>
inline constexpr int kMembers<TierStats> = 8;
template <>
inline constexpr int kMembers<Step> = 8;
template <>
inline constexpr int kMembers<Cache::Outcome> = 3;
template <>
inline constexpr int kMembers<Cache::Stats> = 2;
template <>
inline constexpr int kMembers<Erasure> = 4;

namespace protocol {

inline constexpr std::string_view kName = "tokenferry cache";
/// Any change to a message, or to its meaning, takes a new one.
inline constexpr std::uint32_t kVersion = 1;

inline constexpr std::size_t kMostGreetingBytes = 8 << 10;
inline constexpr std::size_t kMostRequestBytes = 64 << 20;
inline constexpr std::size_t kMostReplyBytes = 128 << 20;
inline constexpr std::int64_t kMostModelBytes = 4096;
/// Of one prompt: the layers of all series, its chunks, and the product of the two.
inline constexpr std::int64_t kMostLayers = 4096;
inline constexpr std::int64_t kMostChunks = 1 << 18;
inline constexpr std::int64_t kMostRecords = 1 << 22;
inline constexpr std::int64_t kMostLeases = 1 << 16;  ///< Of one client.
inline constexpr std::int64_t kMostChunkBytes = std::int64_t{1} << 40;
/// A client's own memory starts with this many zeros, which no record's check passes.
inline constexpr std::int64_t kBlankBytes = 4096;

/// Starts the first message in each direction, in every version.
struct Version {
  static constexpr int kMembers = 3;
  std::string name{kName};
  std::uint32_t number = kVersion;
  std::string release = TF_VERSION;
};

/// Follows a client's `Version`.
struct Greeting {
  static constexpr int kMembers = 4;
  Key session{};         ///< Random.
  bool further = false;  ///< Whether the session exists. It ends with its first connection.
  std::string model{};
  std::int64_t largest_chunk = 0;  ///< 0 for a client that moves no KV, and so gets no memory.
};

/// The reply to a greeting. With it come the pool and then the client's own memory, which has its
/// spare buffers. An offset counts through both.
struct Welcome {
  static constexpr int kMembers = 2;
  std::int64_t capacity = 0;
  std::int64_t own_bytes = 0;
};

/// Starts each reply. After `refused` comes a text, and the connection stays usable.
enum class Status : std::uint8_t { done, refused };

struct Nothing {
  static constexpr int kMembers = 0;
};

/// A `Prompt`.
struct Chunks {
  static constexpr int kMembers = 4;
  std::vector<Key> keys;
  std::vector<Series> series;
  std::string tenant;  ///< The pseudonym.
  std::uint32_t newest_key = 0;
};

/// Shows that the client is alive.
struct Ping : Nothing {
  using Reply = Nothing;
};

struct LookUp {
  static constexpr int kMembers = 2;
  LeaseId lease;
  Chunks chunks;

  struct Reply {
    static constexpr int kMembers = 4;
    std::int64_t pooled = 0;
    std::int64_t held = 0;
    std::vector<std::int64_t> stops;
    std::vector<std::int64_t> pooled_stops;
  };
};

struct OpenRead {
  static constexpr int kMembers = 5;
  using Reply = Nothing;
  LeaseId lease;
  LeaseId lookup;
  std::uint64_t series;
  std::int64_t first;
  std::int64_t end;
};

struct OpenWrite {
  static constexpr int kMembers = 3;
  using Reply = Nothing;
  LeaseId lease;
  Chunks chunks;
  std::int64_t begun = 0;  ///< As in `Prompt`.
};

struct Next {
  static constexpr int kMembers = 2;
  using Reply = std::optional<Step>;
  LeaseId lease;
  std::uint32_t microseconds;
};

struct Arrived {
  static constexpr int kMembers = 3;
  using Reply = bool;
  LeaseId lease;
  std::uint32_t layer;
  std::uint32_t microseconds;
};

struct Allocate {
  static constexpr int kMembers = 3;
  using Reply = std::vector<Extent>;
  LeaseId lease;
  std::int64_t first;
  std::vector<std::uint32_t> sizes;
};

struct Shrink {
  static constexpr int kMembers = 2;
  using Reply = Nothing;
  LeaseId lease;
  std::int64_t end;
};

/// Also ends the lease.
struct Finish {
  static constexpr int kMembers = 2;
  using Reply = Cache::Outcome;
  LeaseId lease;
  std::vector<std::int64_t> failed;
};

struct Flush : Nothing {
  using Reply = std::int64_t;  ///< How often a tier has lost chunks since the greeting.
};

/// The counters in `Stats` start anew, for this client.
struct ResetCounts : Nothing {
  using Reply = Nothing;
};

/// Of the whole cache, with counters since the greeting.
struct Stats : Nothing {
  using Reply = Cache::Stats;
};

/// What one tier holds of one model and tenant.
struct Holding {
  static constexpr int kMembers = 5;
  std::string tier;
  std::string model;  ///< This and the next are empty if they are not known.
  std::string tenant;
  std::int64_t chunks = 0;
  std::int64_t stored_bytes = 0;
};

/// For an operator, with counters since the server's start.
struct Report : Nothing {
  struct Reply {
    static constexpr int kMembers = 5;
    std::int64_t capacity = 0;
    std::int64_t clients = 0;         ///< That name a model.
    std::int64_t reserved_bytes = 0;  ///< By saves under way.
    Cache::Stats stats;
    std::vector<Holding> holdings;
  };
};

/// The pin outlasts the session.
struct Pin {
  static constexpr int kMembers = 2;
  using Reply = std::int64_t;
  Chunks chunks;
  std::int64_t microseconds;
};

struct Drop {
  static constexpr int kMembers = 2;
  using Reply = Erasures;
  std::string tenant;  ///< The pseudonym.
  bool unattributed = false;
};

/// A request is the leases that the client has let go, the call's place in this list as one byte,
/// and the call.
using Call = std::variant<Ping, LookUp, OpenRead, OpenWrite, Next, Arrived, Allocate, Shrink,
                          Finish, Flush, ResetCounts, Stats, Report, Pin, Drop>;

template <class One, std::size_t kPlace = 0>
consteval std::uint8_t number_of() {
  if constexpr (std::is_same_v<One, std::variant_alternative_t<kPlace, Call>>) {
    return kPlace;
  } else {
    return number_of<One, kPlace + 1>();
  }
}

template <class One>
Message encode_request(const std::vector<LeaseId>& released, const One& call) {
  return Encoder::of(released, number_of<One>(), call);
}

struct Request {
  std::vector<LeaseId> released;
  Call call;
};

/// The other side has understood a message, and will not do what it asks.
class Refused : public Error {
 public:
  using Error::Error;
};

// These throw Disconnected for a message of the wrong shape.
Request decode_request(std::span<const std::byte> message);
/// Reads the other side's `Version`, and throws Refused unless it is this one.
void check_version(Decoder& message, bool of_server);

/// Throws Refused if that is the reply.
template <class Reply>
Reply decode_reply(Decoder message) {
  const auto status = message.next<Status>();
  if (status == Status::refused) throw Refused(message.last<std::string>());
  if (status != Status::done) throw Disconnected("a reply has an unknown status");
  return message.last<Reply>();
}

bool is_pseudonym(std::string_view text);
std::int64_t layers_of(std::span<const Series> series);
/// Throws InvalidArgument unless a cache can safely be given these.
void check_chunks(const Chunks& chunks);

/// Whether a record of that layer may have this size.
bool allows(const ChunkFormat& format, std::size_t layer, std::int64_t bytes);

// The rest is for a client. It throws Disconnected for any reply that would take a transfer outside
// its chunks, its buffers or the memory that it has mapped.
void check_found(const LookUp::Reply& found, std::int64_t chunks);
void check_pinned(std::int64_t pinned, std::int64_t chunks);
void check_erasures(const Erasures& erasures);

struct TransferBounds {
  const Prompt& prompt;
  std::optional<std::size_t> read_series;  ///< Nothing for a write.
  std::int64_t first;
  std::int64_t end;
  std::int64_t memory_bytes;

  void check(const Step& step) const;
  void check(std::span<const Extent> room, std::span<const std::uint32_t> sizes) const;

 private:
  [[nodiscard]] bool allows_chunks(const Step& step) const;
  [[nodiscard]] bool allows_records(const Step& step) const;
};

}  // namespace protocol
}  // namespace tokenferry::kv
