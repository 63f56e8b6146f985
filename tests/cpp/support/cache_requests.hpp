#pragma once

#include "kv/cache/server/session.hpp"

// A cache server's parsers, as the tests and the fuzzer drive them.
namespace tokenferry::testing {

/// Two clients of a small cache, whose calls some bytes choose. Most calls are nearly right, since
/// random bytes would seldom get past the first check.
class CacheRequests {
 public:
  static constexpr std::int64_t kCapacity = 64 << 10;

  explicit CacheRequests(std::span<const std::byte> script, kv::CacheOptions options = {})
      : script_(script), cache_(open(std::move(options))) {}

  /// Throws Error if anything is still held once the sessions have ended.
  void run() {
    parse(script_);
    while (!script_.empty()) call(sessions_[below(8) == 0 ? 1 : 0]);
    for (kv::Session& session : sessions_) session.end(true);
    cache_->flush("test");
    if (cache_->stats().pool.leased != 0) {  // Pins outlast their sessions.
      for (const auto& held : labels_.holdings()) cache_->drop({kv::pseudonym_of(held.tenant)});
    }
    if (cache_->stats().pool.leased != 0 || served_.reserved_bytes != 0)
      throw Error("the sessions have ended, and something is still held");
  }

  std::int64_t done = 0;
  std::int64_t refused = 0;
  std::int64_t read_chunks = 0;

 private:
  static std::unique_ptr<kv::OwnCache> open(kv::CacheOptions options) {
    options.capacity = kCapacity;
    options.timeout = Seconds(60);
    options.quotas = {{std::string(16, '1'), kCapacity / 8}};
    options.reserved = {{std::string(16, '0'), kCapacity / 4}};
    options.drop_patience = Seconds(0);
    return kv::open_cache(options);
  }

  std::int64_t below(int bound) {
    if (script_.empty()) return 0;
    const int byte = std::to_integer<int>(script_.front());
    script_ = script_.subspan(1);
    return byte % bound;
  }

  /// Mostly `usual`.
  std::int64_t about(std::int64_t usual) {
    const std::array<std::int64_t, 8> others{usual + 1, usual - 1, usual + 16, 0,
                                             -1,        1LL << 31, INT64_MAX,  INT64_MIN};
    const auto choice = below(256) - 248;
    return choice < 0 ? usual : others[choice];
  }

  kv::protocol::Chunks chunks() {
    kv::protocol::Chunks made{{}, {}, std::string(16, static_cast<char>('0' + below(2)))};
    const auto start = below(3) * 8;
    for (std::int64_t left = below(9); left > 0; --left) {
      // So that keys also come twice, and in other orders.
      const auto number = below(16) == 0 ? below(24) : start + std::ssize(made.keys);
      made.keys.emplace_back().fill(static_cast<std::byte>(number));
    }
    made.newest_key = below(32) == 0 ? 1 : 0;
    const auto kind = below(4);
    for (std::int64_t series = 0; series <= kind / 2; ++series) {
      kv::Series& one = made.series.emplace_back();
      const std::int64_t layers = 1 + series;
      one.format = {{static_cast<std::size_t>(layers), {about(64), about(2048)}},
                    about(1024),
                    about(2048 * layers),
                    true};
      one.reach = about(kind % 2 == 1 && series == kind / 2 ? 2 : 0);
      for (std::int64_t chunk = 0; one.reach != 0 && chunk < std::ssize(made.keys); ++chunk)
        one.given.push_back(about(chunk));
    }
    return made;
  }

  template <class Call>
  std::optional<typename Call::Reply> ask(kv::Session& session, const Call& call) {
    std::vector<kv::LeaseId> released;
    if (below(32) == 31) released.push_back(leases_ - below(8));
    auto request = kv::protocol::encode_request(released, call);
    if (below(64) == 63) request[below(256) % request.size()] = static_cast<std::byte>(below(256));
    kv::Message reply;
    try {
      reply = session.answer(request).reply;
      auto answer = kv::protocol::decode_reply<typename Call::Reply>(kv::Decoder(reply));
      ++done;
      return std::optional<typename Call::Reply>(std::in_place, std::move(answer));
    } catch (const Error&) {
      ++refused;
      return std::nullopt;
    }
  }

  void call(kv::Session& session) {
    const auto choice = below(16);
    if (choice == 0) session.revoke();
    if (choice == 1) ask(session, kv::protocol::Report{});
    if (choice == 2) ask(session, kv::protocol::Flush{});
    if (choice == 3) ask(session, kv::protocol::Next{leases_ - below(8), 0});
    if (choice == 4 && below(4) == 0) pin(session);
    if (choice == 5 && below(16) == 0)
      ask(session, kv::protocol::Drop{std::string(about(16) & 31, '1'), below(2) == 0});
    if (choice > 3) choice % 2 == 0 ? write(session) : read(session);
  }

  void pin(kv::Session& session) {
    ask(session, kv::protocol::Pin{chunks(), about(below(2) == 0 ? 1 : 60'000'000)});
  }

  std::optional<kv::Step> step_of(kv::Session& session, kv::LeaseId lease) {
    const auto step = ask(session, kv::protocol::Next{about(lease), 20'000});
    return step && *step && (*step)->kind != kv::Step::Kind::end ? *step : std::nullopt;
  }

  void write(kv::Session& session) {
    const kv::LeaseId lease = ++leases_;
    if (!ask(session, kv::protocol::OpenWrite{lease, chunks()})) return;
    while (const auto step = step_of(session, lease)) {
      std::int64_t end = step->end;
      for (std::size_t layer = 0; layer <= step->series; ++layer) {
        const std::vector sizes(end - step->first, static_cast<std::uint32_t>(about(1536)));
        const auto room = ask(session, kv::protocol::Allocate{lease, about(step->first), sizes});
        if (!room) break;
        end = step->first + std::min(std::ssize(*room), std::ssize(sizes));
        ask(session, kv::protocol::Shrink{lease, about(end)});
      }
      if (script_.empty()) break;
    }
    if (below(8) < 7) ask(session, kv::protocol::Finish{lease, {}});
  }

  void read(kv::Session& session) {
    const kv::LeaseId lookup = ++leases_;
    const kv::LeaseId lease = ++leases_;
    const auto found = ask(session, kv::protocol::LookUp{lookup, chunks()});
    if (!found) return;
    const auto series = static_cast<std::uint64_t>(about(below(4) / 3));
    ask(session, kv::protocol::OpenRead{lease, about(lookup), series, about(below(2) * below(4)),
                                        about(found->held)});
    while (const auto step = step_of(session, lease)) {
      read_chunks += std::ssize(step->records);
      ask(session, kv::protocol::Arrived{lease, static_cast<std::uint32_t>(about(0)), 20'000});
    }
    std::vector<std::int64_t> failed;
    for (auto left = below(16) - 13; left > 0; --left) failed.push_back(about(below(4)));
    if (below(8) < 7) ask(session, kv::protocol::Finish{lease, failed});
    if (below(8) < 7) session.release({&lookup, 1});
  }

  /// The bytes as they are, as each kind of message.
  void parse(std::span<const std::byte> bytes) {
    namespace protocol = kv::protocol;
    const kv::ChunkFormat format{.records = {{64, 128}}};
    kv::Prompt prompt{{2, kv::Key{}}, {}, ""};
    prompt.series.push_back({format});
    prompt.series.push_back({format, 1, {0, 1}});
    const auto step = [&](std::optional<std::size_t> series) {
      if (const auto reply = protocol::decode_reply<protocol::Next::Reply>(kv::Decoder(bytes)))
        protocol::TransferBounds{prompt, series, 0, 2, kCapacity}.check(*reply);
    };
    const std::array<std::function<void()>, 8> parsers{
        [&] { protocol::check_erasures(protocol::decode_reply<kv::Erasures>(kv::Decoder(bytes))); },
        [&] { sessions_[0].answer(bytes); },
        [&] {
          kv::Decoder message(bytes);
          protocol::check_version(message, false);
          const kv::Session session(served_, message.last<protocol::Greeting>());
        },
        [&] { step(std::nullopt); },
        [&] { step(0); },
        [&] { step(1); },
        [&] {
          protocol::check_found(protocol::decode_reply<protocol::LookUp::Reply>(kv::Decoder(bytes)),
                                2);
        },
        [&] { protocol::decode_reply<protocol::Report::Reply>(kv::Decoder(bytes)); }};
    for (const auto& parser : parsers) {
      try {
        parser();
      } catch (const Error&) {
        ++refused;
      }
    }
  }

  std::span<const std::byte> script_;
  std::unique_ptr<kv::OwnCache> cache_;
  kv::Labels labels_{std::nullopt, [this] { return cache_->inventory(); }, {}};
  kv::Served served_{*cache_, labels_, kCapacity, kCapacity, Seconds(60)};
  kv::protocol::Greeting greeting_{.model = "m", .largest_chunk = 4096};
  std::array<kv::Session, 2> sessions_{kv::Session(served_, greeting_),
                                       kv::Session(served_, greeting_)};
  kv::LeaseId leases_ = 0;
};

}  // namespace tokenferry::testing
