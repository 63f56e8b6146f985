#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "device/scratch.hpp"
#include "fabric/fabric.hpp"

namespace tokenferry::fabric {

/// The most exchanges that a rank may have begun and not finished.
inline constexpr int kMostOpen = 32;

/// A window holds metadata, then rows. A buffer slot has one window for what its rank sends, and
/// one for what that rank receives from other hosts.
enum class WindowRole : std::uint8_t { own, received };
enum class Region : std::uint8_t { metadata, rows };

struct Space {
  std::byte* metadata;
  std::byte* rows;
};

/// Bytes in the window of a rank of this host.
struct Range {
  int rank;
  WindowRole role;
  Region region;
  std::int64_t at;
  std::int64_t bytes;
};

/// Tells the ranks of a host where one rank's rows of an exchange are.
struct BufferDescriptor {
  std::array<Window::Handle, 2> windows{};  ///< By WindowRole.
  std::array<std::int64_t, 2> rows_at{};
  std::int64_t fragment_bytes = 0;   ///< Not 0 if the rows reach the window fragment by fragment.
  std::uint32_t first_fragment = 0;  ///< The count of the kCopiedOut flag before those.
  std::int32_t buffer = 0;
  bool by_copies = false;
  std::int32_t open_count = 0;
  std::array<std::uint32_t, kMostOpen> open{};  ///< Earlier exchanges that it had not finished.
};

/// The buffers of one exchange.
struct BufferSlot {
  int index = 0;
  std::uint32_t number = 0;  ///< Of the exchange, the same on all ranks.
  bool open = false;         ///< This rank has not finished the exchange.
  bool read = true;          ///< All neighbours have.
  BufferDescriptor descriptor;
  std::vector<BufferDescriptor> descriptors;  ///< By rank; empty until they are exchanged.
  std::vector<int> awaited;  ///< The neighbours for which the inbound stream has waited.
  bool inbound = false;      ///< Whether that stream works for this exchange.
  std::array<std::shared_ptr<Window>, 2> windows;
  device::Scratch staging;
  device::Scratch inbox;
  device::Event filled;
  device::Event copied_out;
  device::Event arrived;
};

/// How the ranks of a host exchange rows whose sizes the hosts know. A rank writes only its own
/// windows. Its neighbours read them with kernels, or fetch them with copy engines.
///
/// An exchange has three stages. The first and last run on the caller's stream, which must follow
/// all earlier ones. The middle stages run in order on any one thread, and queue only copies and
/// waits for flags.
///
/// No rank waits for a buffer slot to become free; it takes another. Each descriptor lists the
/// exchanges that its sender still has open, and the sender's flag follows its work on all others.
/// So a slot is free once a later exchange has finished whose descriptors do not list it.
class LocalExchange {
 public:
  /// The bytes that `Fabric::gather` must carry.
  static std::int64_t message_bytes(std::int64_t header_bytes);

  LocalExchange(const char* operation, Fabric& fabric);
  LocalExchange(const LocalExchange&) = delete;
  LocalExchange& operator=(const LocalExchange&) = delete;
  /// The device must have left all buffers.
  ~LocalExchange();

  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  /// Whether copy engines should move so many bytes. For a caller that waits at once they pay only
  /// through host memory, where they keep both directions of the link busy.
  [[nodiscard]] bool prefers_copies(std::int64_t bytes, bool overlapped) const;
  [[nodiscard]] std::int64_t copy_bytes() const { return copy_bytes_; }

  // The first stage. Nothing has changed for the other ranks until `post`.
  BufferSlot& claim(bool by_copies);
  /// Where kernels write what this rank sends.
  Space outbox(BufferSlot& buffer, std::int64_t metadata_bytes, std::int64_t row_bytes,
               Stream stream);
  void post(BufferSlot& buffer, Stream stream);

  // The middle stage. Whatever it throws must end the group.
  /// Starts the first `row_bytes` on their way to the neighbours.
  void copy_out(BufferSlot& buffer, std::int64_t row_bytes);
  /// Room for rows that this rank passes on. They must be there before `all_gather`.
  Space receive_space(BufferSlot& buffer, std::int64_t metadata_bytes, std::int64_t row_bytes);
  /// All-gathers the descriptors and `header` among this host's ranks. `headers` is by rank,
  /// and `on_delay` as in `Fabric::gather`.
  void all_gather(const char* operation, BufferSlot& buffer, std::span<const std::byte> header,
                  std::span<std::byte> headers, const std::function<void()>& on_delay = {});
  /// Where kernels will find each range.
  std::vector<const std::byte*> fetch(BufferSlot& buffer, std::span<const Range> ranges);
  /// A stream whose work follows the first stage and what was fetched, and precedes the last stage.
  Stream inbound(BufferSlot& buffer);
  /// Makes that stream wait for all neighbours, so that its kernels may read their windows.
  void await_neighbours(BufferSlot& buffer, Stream stream);
  void mark_ready(BufferSlot& buffer);

  // The last stage. Kernels read between the two calls.
  void wait(BufferSlot& buffer, Stream stream);
  void release(BufferSlot& buffer);

  /// Grows `scratch`, once `stream` has left it, and counts it among this rank's buffers.
  std::byte* reserve(device::Scratch& scratch, std::int64_t bytes, Stream stream);
  /// Waits for the copies.
  void drain();

 private:
  Space grow(BufferSlot& buffer, WindowRole role, std::int64_t metadata_bytes,
             std::int64_t row_bytes);
  void map_new_windows(const char* operation, BufferSlot& buffer,
                       const std::function<void()>& on_delay);
  void copy_in(const BufferSlot& buffer, const Range& range, const device::Copy& whole);
  [[nodiscard]] bool staged(const BufferSlot& buffer) const;

  Fabric& fabric_;
  device::Backend& backend_;
  std::int64_t copy_bytes_;
  device::OwnedStream outbound_;
  device::OwnedStream inbound_;
  std::atomic<std::int64_t> bytes_ = 0;
  // Freeing waits for the whole device, so only the middle stage does. If one rank's caller and
  // another's middle stage both did, each could wait for an NCCL kernel that needs the other.
  std::mutex outgrown_mutex_;
  std::vector<device::Scratch> outgrown_;
  // Of the first and last stage.
  std::deque<BufferSlot> buffers_;
  std::uint32_t exchanges_ = 0;
  // Of the middle stage.
  std::uint32_t fragments_ = 0;
  std::map<std::array<int, 3>, std::shared_ptr<Window>> mapped_;  // By rank, buffer slot and role.
  std::vector<std::byte> gathered_;
};

}  // namespace tokenferry::fabric
