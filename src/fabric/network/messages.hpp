#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "fabric/network/buffer.hpp"
#include "fabric/network/coder.hpp"
#include "record/secret_key.hpp"
#include "tokenferry/collective.hpp"

// A message is a record without its header, which both ends can make. docs/reference/formats.md is
// the specification.
namespace tokenferry::fabric {

/// AES-GCM's safety margin shrinks with the square of what one key has sealed. This many records of
/// 1 MiB stay within the limit that TLS 1.3 sets (RFC 8446, section 5.5).
inline constexpr std::uint64_t kRecordsPerKey = 1U << 18U;

/// One direction between two ranks. Both ends count its messages, so none carries its number.
struct Channel {
  std::int32_t sender = 0;
  std::int32_t receiver = 0;
  std::optional<record::SecretKey> key;
  std::uint64_t serial = 0;
  record::Cipher cipher = record::Cipher::chacha20_poly1305;  ///< With a key.
  std::uint64_t key_updates = 0;
};

enum class Content : std::uint8_t { control, headers, rows };

/// Bytes for, or from, one rank.
struct Extent {
  Collective::Part part;
  bool packed;
};

/// The size of a record of raw segments, which no other exceeds.
std::uint32_t largest_record(std::size_t raw_bytes);

/// For a message that has failed its check.
[[noreturn]] void throw_unopened(const char* operation, int sender);

/// What a rank sends, or receives, in one exchange. Messages go in rounds, which the two ends of a
/// channel derive from its sizes alone.
class Messages {
 public:
  /// Records lie in `memory_kind`. Without one, `place_in` or `find_in` says where they lie.
  Messages(device::Backend& backend, std::optional<MemoryKind> memory_kind,
           std::uint32_t most_raw_bytes);

  /// Replaces all messages, and gives each its number in `channels[rank]`. Until `arrange` or
  /// `accept`, each has the size of raw segments.
  void cut(std::span<const Extent> extents, std::span<Channel> channels, Content content);

  /// Lays out the segments once they are measured.
  void arrange();

  /// The headers of each rank's messages, in order.
  [[nodiscard]] std::vector<std::vector<record::Header>> headers(int ranks) const;
  /// Takes the sizes from the headers that the senders made. Returns the rank of one whose header
  /// is not the expected one, or has an impossible size.
  std::optional<int> accept(const std::vector<std::vector<record::Header>>& headers);

  // For records that travel whole, one after another. Each is taken off the front of its rank's
  // bytes.
  /// Writes the headers, and has the segments follow them. There must be room.
  void place_in(std::span<std::span<std::byte>> room);
  /// As `accept`, with the headers that it finds there.
  std::optional<int> find_in(std::span<std::span<std::byte>> unread);

  [[nodiscard]] std::size_t rounds() const { return rounds_.size(); }
  /// Both are empty past the last round.
  [[nodiscard]] std::vector<Collective::Part> parts(std::size_t round) const;
  [[nodiscard]] std::span<SegmentTask> tasks(std::size_t round) const;
  [[nodiscard]] std::span<SegmentTask> tasks() const { return tasks_; }

  /// The sender of a message that failed to open.
  [[nodiscard]] std::optional<int> failure() const;

 private:
  struct Message {
    Extent extent;
    record::SealContext* context = nullptr;
    std::span<SegmentTask> tasks;

    [[nodiscard]] record::Header& header() const { return context->identity.header; }
    /// Takes the size from the sender's header, unless that is not as expected.
    [[nodiscard]] bool accept(const record::Header& theirs) const;
    void move_to_front_of(std::span<std::byte>& bytes) const;
  };

  std::uint32_t most_raw_bytes_;
  Buffer context_buffer_;
  Buffer task_buffer_;
  std::optional<Buffer> record_buffer_;
  std::vector<Message> messages_;  // By round, and within one in the order of the extents.
  std::vector<std::span<Message>> rounds_;
  std::span<SegmentTask> tasks_;
};

}  // namespace tokenferry::fabric
