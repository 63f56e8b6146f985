#include "fabric/network/network.hpp"

#include <gtest/gtest.h>

#include <deque>
#include <random>
#include <set>

#include "support/certificates.hpp"
#include "support/elements.hpp"
#include "support/expect.hpp"
#include "support/parsers.hpp"
#include "support/thread_ranks.hpp"

namespace tokenferry::fabric {
namespace {

using testing::Certificates;
using testing::expect_error;
using testing::run_ranks;
using testing::ThreadRank;
using Bytes = ThreadRank::Bytes;
using DeviceBytes = stand_in::Vector<std::byte>;

enum class Hardware : std::uint8_t { cpu, gpu_with_host_wire, gpu_with_device_wire };

std::optional<Credentials> member(bool sealed = true) {
  return sealed ? std::optional(Certificates::of("member")) : std::nullopt;
}

/// Normally distributed values, and zeros in a last part of one.
Bytes values(std::size_t bytes, unsigned seed, DType dtype = kBFloat16) {
  Bytes made(bytes);
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  for (std::int64_t i = 0; i < std::ssize(made) / dtype.bytes(); ++i)
    testing::write_element(dtype, made.data(), i, normal(random));
  return made;
}

/// One rank's end of a network.
struct End {
  End(ThreadRank& self, Hardware hardware, const std::optional<Credentials>& credentials) {
    std::vector<int> peers;
    for (int rank = 0; rank < self.size(); ++rank) {
      if (rank != self.rank()) peers.push_back(rank);
    }
    std::shared_ptr<device::Backend> backend = device::open_cpu();
    auto coder = cpu_coder(2);
    if (hardware != Hardware::cpu) {
      backend = device::open_cuda(self.rank());
      coder = cuda_coder(self.rank());
      if (hardware == Hardware::gpu_with_device_wire) self.gpu = stand_in::Gpu(self.rank());
    }
    device = backend;
    stream = backend->make_stream();
    network = std::make_unique<Network>(
        "ExpertGroup", self.shared(), backend, std::move(coder),
        NetworkOptions{credentials, Seconds(30), 64 << 10, peers, 110'000});
  }

  /// Between two ranks.
  void swap(int peer, const Bytes& out, Bytes& in, bool pack) const {
    sent.assign(out.begin(), out.end());
    received.assign(in.begin(), in.end());
    network->all_to_all("dispatch",
                        std::array{PeerRows{peer, sent.data(), std::ssize(out), kBFloat16}},
                        std::array{PeerRows{peer, received.data(), std::ssize(in), kBFloat16}},
                        pack, {stream.get()});
    std::ranges::copy(received, in.begin());
  }

  /// Starts a call. Returns every peer's header at its place.
  Bytes trade_headers(const Bytes& header, int ranks, std::span<const PeerRows> outgoing = {},
                      bool pack = false) const {
    Bytes all(header.size() * ranks);
    network->send_header("dispatch", header, outgoing, pack, {stream.get()});
    network->receive_headers("dispatch", all);
    return all;
  }

  /// A whole call between two ranks, whose rows go with the header.
  void call(int peer, const Bytes& out, Bytes& in, bool pack) const {
    sent.assign(out.begin(), out.end());
    trade_headers(values(40, 1), 2,
                  std::array{PeerRows{peer, sent.data(), std::ssize(out), kBFloat16}}, pack);
    swap(peer, out, in, pack);
  }

  mutable DeviceBytes sent;
  mutable DeviceBytes received;
  std::shared_ptr<device::Backend> device;
  device::OwnedStream stream;
  std::unique_ptr<Network> network;
};

class NetworkOn : public ::testing::TestWithParam<Hardware> {};

/// What one rank sends another: sizes that differ by pair, and that end inside segments and units.
std::vector<std::pair<Bytes, DType>> payload(int from, int to) {
  if (from == to || (from == 2 && to == 0)) return {};
  const unsigned seed = (3 * from) + to;
  return {{values(37, seed, kFloat32), kFloat32},
          {{}, kBFloat16},
          {values(((1 + from) * 49152) + (to * 514), seed), kBFloat16},
          {values(4096, seed, kFloat16), kFloat16}};
}

void exchange_payload(const ThreadRank& self, const End& end, bool pack, bool with_headers) {
  const Stream stream{end.stream.get()};
  std::deque<DeviceBytes> held;
  std::vector<PeerRows> outgoing;
  std::vector<PeerRows> incoming;
  std::vector<Bytes> expected;
  const int skew = self.rank() == 1 ? 2 : 0;
  for (int peer = 0; peer < self.size(); ++peer) {
    for (const auto& [bytes, dtype] : payload(self.rank(), peer)) {
      // An extent holds its values only once the stream has run.
      std::byte* data = held.emplace_back(bytes.size() + 16).data() + skew;
      if (!bytes.empty())
        end.device->copy_one(
            {data, held.emplace_back(bytes.begin(), bytes.end()).data(), std::ssize(bytes)},
            stream);
      outgoing.push_back({peer, data, std::ssize(bytes), dtype});
    }
    for (const auto& [bytes, dtype] : payload(peer, self.rank())) {
      DeviceBytes& place = held.emplace_back(bytes.size() + 16, std::byte{0xee});
      incoming.push_back({peer, place.data() + skew, std::ssize(bytes), dtype});
      std::ranges::copy(bytes, expected.emplace_back(place.begin(), place.end()).begin() + skew);
    }
  }
  if (with_headers) {
    // Rank 2's rows are too many to go with them. Each rank chooses whether to pack those that do.
    for (int refused = 0; refused < 2; ++refused) {
      const Bytes all =
          end.trade_headers(values(1001, self.rank()), 3, outgoing, pack && self.rank() > 0);
      for (int rank = 0; rank < 3; ++rank) {
        EXPECT_TRUE(
            rank == self.rank() ||
            std::ranges::equal(std::span(all).subspan(rank * 1001, 1001), values(1001, rank)));
      }
    }
  }
  end.network->all_to_all("dispatch", outgoing, incoming, pack, stream);
  for (std::size_t i = 0; i < incoming.size(); ++i)
    EXPECT_TRUE(std::equal(expected[i].begin(), expected[i].end(), incoming[i].data - skew)) << i;
}

// Rank 0 is always on the CPU, so each device also opens what the other has sealed.
TEST_P(NetworkOn, DeliversRowsAndControlMessagesExactly) {
  for (const bool sealed : {false, true}) {
    run_ranks(3, [&](ThreadRank& self) {
      const End end(self, self.rank() == 0 ? Hardware::cpu : GetParam(), member(sealed));
      EXPECT_EQ(end.network->sealed(), sealed);
      for (const bool pack : {false, true}) {
        exchange_payload(self, end, pack, false);
        exchange_payload(self, end, pack, true);
      }
    });
  }
}

TEST(Network, SendsPlainRowsInOneCallAndPackedOnesSmaller) {
  run_ranks(2, [](ThreadRank& self) {
    const End end(self, Hardware::cpu, std::nullopt);
    const Bytes out = values(14336 * 16, 1);
    Bytes in(out.size());
    const auto wire_bytes = [&](bool pack) {
      const auto before = end.network->sent_bytes();
      end.swap(1 - self.rank(), out, in, pack);
      return static_cast<double>(end.network->sent_bytes() - before);
    };
    const int before = self.started;
    const double plain = wire_bytes(false);
    EXPECT_EQ(plain, out.size());
    EXPECT_EQ(self.started, before + 1);
    EXPECT_GE(plain / wire_bytes(true), 1.4);
  });
}

TEST(Network, ShowsNoPlainBytesAndRepeatsNoCiphertext) {
  std::array<std::vector<Bytes>, 2> seen;
  const Bytes out = values(2048, 1);
  run_ranks(2, [&](ThreadRank& self) {
    const End end(self, Hardware::cpu, member());
    self.tap = [&](int, Bytes& part) { seen[self.rank()].push_back(part); };
    Bytes in(out.size());
    end.swap(1 - self.rank(), out, in, false);
    end.swap(1 - self.rank(), out, in, false);
    end.trade_headers(out, 2);
    end.call(1 - self.rank(), out, in, false);
  });
  const auto end_of = [](const Bytes& bytes) {
    return std::string_view(reinterpret_cast<const char*>(&bytes.back()) - 15, 16);
  };
  std::set ends{end_of(out)};
  for (const auto& parts : seen) {
    for (const Bytes& part : parts) ends.insert(end_of(part));
  }
  EXPECT_EQ(ends.size(), 11);
}

using Damage = std::function<void(Bytes& part, const std::vector<Bytes>& earlier)>;

/// Rank 0 damages its part number `victim`. An exchange has two messages, after their headers if
/// packed.
void expect_caught(Hardware hardware, bool sealed, bool pack, std::size_t victim,
                   const Damage& damage, bool with_headers = false) {
  const Bytes out = values(with_headers ? 2048 : 128 << 10, 1);
  run_ranks(2, [&](ThreadRank& self) {
    const End end(self, self.rank() == 0 ? Hardware::cpu : hardware, member(sealed));
    Bytes in(out.size());
    const auto swap = [&] {
      while (true) (end.*(with_headers ? &End::call : &End::swap))(1 - self.rank(), out, in, pack);
    };
    if (self.rank() == 1) {
      expect_error<IntegrityError>("from rank 0", swap);
      expect_error<IntegrityError>("from rank 0", swap);
      for (std::size_t i = 0; i < in.size(); ++i)
        ASSERT_TRUE(in[i] == out[i] || in[i] == std::byte{0}) << "unchecked data at " << i;
      return;
    }
    std::vector<Bytes> earlier;
    self.tap = [&](int, Bytes& part) {
      if (earlier.size() > victim + 8) throw Error("the damage went unnoticed");
      earlier.push_back(part);
      if (earlier.size() == victim + 1) damage(part, earlier);
    };
    const auto lost = expect_error<PeerLost>("dispatch: ", swap);
    EXPECT_TRUE(lost && lost->ranks() == std::vector{1});
  });
}

Damage flip(std::size_t at) {
  return [at](Bytes& part, auto&) { part.at(at) ^= std::byte{1}; };
}

TEST_P(NetworkOn, EndsOnADamagedMessage) {
  const auto caught = [](bool pack, std::size_t victim, const Damage& damage) {
    expect_caught(GetParam(), true, pack, victim, damage);
  };
  caught(false, 0, flip(40000));
  caught(true, 0, flip(32 + 8));                                            // The size in a header.
  caught(true, 1, flip(9));                                                 // A segment's base.
  caught(false, 2, [](Bytes& part, auto& earlier) { part = earlier[0]; });  // Replayed.
  caught(false, 1, [](Bytes& part, auto& earlier) { part = earlier[0]; });  // Out of its turn.
  caught(false, 2, [](Bytes& part, auto&) { part.erase(part.end() - 16, part.end()); });
}

TEST_P(NetworkOn, ChecksHeadersAndEntriesWithoutCredentials) {
  // The version, the size twice, the raw size and the serial number.
  for (const std::size_t at : {0, 8, 11, 12, 48})
    expect_caught(GetParam(), false, true, 0, flip(at));
  expect_caught(GetParam(), false, true, 1, flip(3));  // A segment's offset.
}

// A call is two parts on a collective: its header, and the rows that go with it.
TEST_P(NetworkOn, EndsOnADamagedFirstMessage) {
  const auto caught = [](bool sealed, bool pack, std::size_t victim, const Damage& damage) {
    expect_caught(GetParam(), sealed, pack, victim, damage, true);
  };
  for (const std::size_t at : {8, 48, 70, 96, 130}) caught(true, false, 0, flip(at));
  for (const std::size_t at : {8, 48, 70, 900}) caught(true, true, 1, flip(at));
  caught(true, false, 3, [](Bytes& part, auto& earlier) { part = earlier[1]; });  // Replayed.
  // Without credentials: the size of the rows twice, and whether they are packed.
  for (const std::size_t at : {0, 3, 8}) caught(false, false, 0, flip(at));
  caught(false, true, 1, flip(12));  // A record's raw size.
}

std::string hardware_name(const ::testing::TestParamInfo<Hardware>& test) {
  return std::array{"Cpu", "GpuWithHostWire", "GpuWithDeviceWire"}[static_cast<int>(test.param)];
}

INSTANTIATE_TEST_SUITE_P(, NetworkOn,
                         ::testing::Values(Hardware::cpu, Hardware::gpu_with_host_wire,
                                           Hardware::gpu_with_device_wire),
                         hardware_name);

TEST(Network, SurvivesSeededDamageToAMessage) {
  Bytes sample;
  run_ranks(2, [&](ThreadRank& self) {
    const End end(self, Hardware::cpu, std::nullopt);
    if (self.rank() == 0)
      self.tap = [&](int, Bytes& part) { sample.insert(sample.end(), part.begin(), part.end()); };
    Bytes in(512);
    end.swap(1 - self.rank(), values(512, 1), in, true);
  });
  ASSERT_TRUE(testing::takes_message(sample, false));
  std::mt19937 random(1);
  for (int trial = 0; trial < 5000; ++trial) {
    Bytes other = sample;
    const std::size_t at = random() % 128;
    other[at] ^= static_cast<std::byte>(1 + (random() % 255));
    const bool in_header = at < sizeof(record::Header) && at / 4 != 2;  // Sizes vary by right.
    ASSERT_FALSE(testing::takes_message(other, false) && in_header) << at;
  }
}

TEST(Network, RefusesBadPiecesAndStaysUsableUntilARankCloses) {
  run_ranks(2, [](ThreadRank& self) {
    const End end(self, Hardware::cpu, std::nullopt);
    const Bytes out = values(64, 1);
    Bytes in(64);
    const auto swap_with = [&](int peer) { return [&, peer] { end.swap(peer, out, in, false); }; };
    expect_error<InvalidArgument>("from 0 to 1, got 2", swap_with(2));
    expect_error<InvalidArgument>("another rank's", swap_with(self.rank()));
    swap_with(1 - self.rank())();
    EXPECT_EQ(in, out);
    if (self.rank() == 0) {
      end.network->close();
      expect_error<InvalidArgument>("closed", swap_with(1));
    } else {
      expect_error<PeerLost>("dispatch: a rank left", swap_with(0));
    }
  });
}

TEST(Network, NeedsACollectiveWithAnAllToAll) {
  struct Bare final : Collective {
    [[nodiscard]] int rank() const override { return 0; }
    [[nodiscard]] int size() const override { return 2; }
    void all_gather(std::span<const std::byte> /*mine*/, std::span<std::byte> /*all*/) override {}
  };
  expect_error<InvalidArgument>("start_all_to_all", [] {
    Network("ExpertGroup", std::make_shared<Bare>(), device::open_cpu(), cpu_coder(1), {});
  });
}

TEST(Admission, DeniesAllRanksWhenOneFallsShort) {
  const auto changed = [](const std::function<void(Credentials&)>& change) {
    Credentials credentials = Certificates::of("member");
    change(credentials);
    return credentials;
  };
  const std::vector<std::pair<std::optional<Credentials>, std::string>> cases{
      {Certificates::of("expired"), ": certificate has expired"},
      {Certificates::of("foreign"), ": it is not signed by the trusted ca"},
      {Certificates::of("unlisted"), ": it has none of allowed_names"},
      {std::nullopt, " has no credentials"},
      {Certificates::of("missing"), " cannot use its certificate"},
      {changed([](auto& own) { own.key = Certificates::of("unlisted").key; }),
       " cannot use its key"},
      {changed([](auto& own) { own.ca = own.key; }), " cannot use its ca"},
      {changed([](auto& own) { own.allowed_names = {}; }), " must have at least one"},
      {changed([](auto& own) { own.allowed_names = {""}; }), " must have whole DNS names"}};
  for (const auto& one : cases) {
    for (const int odd : {0, 2}) {  // The client of every handshake, and the server.
      run_ranks(3, [&](ThreadRank& self) {
        expect_error<AccessDenied>(concat("rank ", odd, one.second), [&] {
          End(self, Hardware::cpu, self.rank() == odd ? one.first : member());
        });
      });
    }
  }
}

TEST(Admission, FailsWhenAnyPartOfItIsAltered) {
  int parts = 1;
  for (int victim = 0; victim < parts; ++victim) {
    std::atomic<int> admitted = 0;
    run_ranks(2, [&](ThreadRank& self) {
      int count = 0;
      self.tap = [&](int, Bytes& part) {
        if (self.rank() == 0 && count++ == victim) part.back() ^= std::byte{0x40};
      };
      try {
        const End end(self, Hardware::cpu, member());
        ++admitted;
      } catch (const Error& error) {
        EXPECT_NE(std::string(error.what()).find("ExpertGroup: "), std::string::npos);
      }
      if (self.rank() == 0) parts = std::max(parts, count);
    });
    EXPECT_LT(admitted, 2) << victim;
  }
  EXPECT_GE(parts, 9);
}

}  // namespace
}  // namespace tokenferry::fabric
