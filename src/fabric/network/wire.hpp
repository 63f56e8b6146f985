#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "fabric/network/buffer.hpp"
#include "tokenferry/collective.hpp"

namespace tokenferry::fabric {
namespace ucx {
class Link;
}  // namespace ucx

using Part = Collective::Part;

/// A connected collective, and the copies that bring bytes to the memory that it carries.
class Wire {
 public:
  Wire(const char* operation, std::shared_ptr<Collective> collective, device::Backend& backend,
       Seconds timeout);
  Wire(const Wire&) = delete;
  Wire& operator=(const Wire&) = delete;
  ~Wire() { close(); }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  /// Where the collective wants its parts.
  [[nodiscard]] MemoryKind memory_kind() const { return memory_kind_; }

  /// Whether it is UCX, which takes host memory too, and in `start_control` a part that is shorter
  /// than its place.
  [[nodiscard]] bool takes_any_size() const { return is_ucx_; }
  [[nodiscard]] bool takes_host_memory() const {
    return is_ucx_ || memory_kind_ == MemoryKind::host;
  }

  /// Starts an all-to-all of parts in `memory_kind()`, behind what is queued on `stream`.
  void start(std::span<const Part> sends, std::span<const Part> receives, Stream stream);
  /// Waits for the oldest one.
  void finish();

  /// A whole all-to-all of the device's memory, behind what is queued on `stream`.
  void move_rows(std::span<const Part> sends, std::span<const Part> receives, Stream stream);
  /// A whole all-to-all of host memory, which waits for no stream of the caller's.
  void move_control(std::span<const Part> sends, std::span<const Part> receives);
  // The same in two halves, with no other all-to-all between them.
  void start_control(std::vector<Part> sends, std::vector<Part> receives);
  void finish_control();
  /// Where it `takes_any_size`: the size of the last part that came from `rank`.
  [[nodiscard]] std::size_t last_size(int rank) const;
  /// Keeps what has started moving, for a caller that waits for something else.
  void progress();

  /// Blocks until the device has done what is queued on `stream`.
  void drain(Stream stream);

  /// Afterwards the collective touches no part.
  void close();
  void free_staging();

  [[nodiscard]] std::int64_t bytes_sent() const { return sent_; }

 private:
  void or_close(const std::function<void()>& call);
  void post(std::span<const Part> sends, std::span<const Part> receives, Stream stream);
  void count(std::span<const Part> sends);
  /// Null for another collective, and once closed.
  [[nodiscard]] ucx::Link* link() const;

  std::shared_ptr<Collective> collective_;
  device::Backend& backend_;
  Seconds timeout_;
  int rank_;
  int size_;
  bool is_ucx_;
  MemoryKind memory_kind_ = MemoryKind::host;
  device::OwnedStream stream_;
  device::Event event_;
  Buffer pinned_;
  Buffer on_device_;
  std::array<std::vector<Part>, 2> control_;  // Of `start_control`.
  std::atomic<std::int64_t> sent_ = 0;
};

/// The size of all of them.
std::size_t bytes_in(std::span<const Part> parts);

/// Copies `mine` into `all`, and returns the sends and the receives that complete an all-gather.
std::array<std::vector<Part>, 2> all_gather_parts(int self, std::span<const std::byte> mine,
                                                  std::span<std::byte> all);

}  // namespace tokenferry::fabric
