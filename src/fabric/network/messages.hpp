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

/// One direction between two ranks. Both ends count its messages, so none carries its number.
struct Channel {
  std::int32_t sender = 0;
  std::int32_t receiver = 0;
  std::optional<record::SecretKey> key;
  std::uint64_t serial = 0;
};

enum class Content : std::uint8_t { control, headers, rows };

/// Bytes for, or from, one rank.
struct Extent {
  Collective::Part part;
  bool packed;
};

/// What a rank sends, or receives, in one exchange. Messages go in rounds, which the two ends of a
/// channel derive from its sizes alone.
class Messages {
 public:
  /// Records lie in `memory_kind`.
  Messages(device::Backend& backend, MemoryKind memory_kind, std::uint32_t most_raw_bytes);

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
  };

  std::uint32_t most_raw_bytes_;
  Buffer context_buffer_;
  Buffer task_buffer_;
  Buffer record_buffer_;
  std::vector<Message> messages_;  // By round, and within one in the order of the extents.
  std::vector<std::span<Message>> rounds_;
  std::span<SegmentTask> tasks_;
};

}  // namespace tokenferry::fabric
