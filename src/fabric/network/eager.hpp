#pragma once

#include <vector>

#include "fabric/network/admission.hpp"
#include "fabric/network/coder.hpp"

namespace tokenferry::fabric {

/// A call's first message to each peer. It holds the call's header, and that peer's rows too if
/// they are few, so that a small call is one message each way. docs/reference/formats.md has the
/// layout.
class EagerMessages {
 public:
  struct Options {
    std::vector<int> peers;
    std::size_t most_bytes;  ///< Of the rows in one message, before packing.
    bool sealed;
  };

  EagerMessages(Wire& wire, Channels& channels, device::Backend& backend, Coder& coder,
                Options options);

  /// Starts a message to each peer, with all of its extents in `outgoing` or with none. Returns the
  /// bytes that those take on the wire.
  std::size_t send(std::span<const std::byte> header, std::span<const Extent> outgoing,
                   Stream stream);
  /// Waits for the peers' messages, and copies each one's header to its rank's place in `all`.
  void receive(const char* operation, std::span<std::byte> all);

  /// Removes the extents that `send` has sent, which are the first ones for their ranks.
  void skip_sent(std::vector<Extent>& outgoing);
  /// Fills, and removes, the extents that came with the headers. `Extent::packed` says whether one
  /// can be packed: the sender has chosen whether it is.
  void deliver(const char* operation, std::vector<Extent>& incoming, Stream stream);

 private:
  /// Goes before the header. Another host's may hold any numbers.
  struct Envelope {
    std::uint32_t body_bytes = 0;
    std::uint32_t extents = 0;
    std::uint32_t packed = 0;
    std::uint32_t zeros = 0;
  };

  struct Direction {
    Direction(device::Backend& backend, device::Backend& host, int ranks);

    Buffer memory;
    std::vector<std::span<std::byte>> messages;  // By rank: all the room that it has.
    std::vector<Envelope> envelopes;
    std::vector<std::byte> texts;  // By rank: the envelope and the header, before they are sealed.
    Messages sealed_texts;
    Messages records;
  };

  void lay_out(Direction& direction) const;
  [[nodiscard]] std::span<std::byte> text(Direction& direction, int rank) const;
  void cut_texts(Direction& direction, std::span<Channel> channels);
  /// Those of the peers whose extents all fit, which it counts in the envelopes.
  std::vector<Extent> choose(std::span<const Extent> outgoing);
  void write_bodies(std::span<const Extent> extents, Stream stream);
  void open_texts(const char* operation);
  /// For each peer, the bytes of its message from `first` up to the end of its body, if any.
  [[nodiscard]] std::vector<Part> parts(const Direction& direction, std::size_t first) const;

  Wire& wire_;
  Channels& channels_;
  device::Backend& backend_;
  Coder& coder_;
  Options options_;
  std::shared_ptr<device::Backend> host_ = device::open_cpu();
  std::unique_ptr<Coder> host_coder_ = cpu_coder(1);
  std::size_t text_bytes_ = 0;
  std::size_t body_at_ = 0;
  std::size_t body_room_;
  Direction out_;
  Direction in_;
  std::vector<std::span<std::byte>> unread_;  // By rank, of the bodies.
  std::vector<std::uint64_t> next_serials_;   // By rank: the first after its body's records.
};

}  // namespace tokenferry::fabric
