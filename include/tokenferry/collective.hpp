#pragma once

#include <cstddef>
#include <span>

#include "tokenferry/errors.hpp"
#include "tokenferry/tensor.hpp"

namespace tokenferry {

/// How ranks meet, and how those of different hosts trade bytes. `torch.distributed` and MPI can
/// both fill it. Ranks without credentials need only `all_gather`, on one host or with UCX.
///
/// Calls may come from different threads, but never two at once, except `cancel`.
class Collective {
 public:
  /// Bytes for, or from, another rank. Never empty.
  struct Part {
    int rank;
    std::span<std::byte> bytes;
  };

  Collective() = default;
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;
  virtual ~Collective() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// Fills `all` with every rank's `mine`, in rank order. All ranks pass the same number of bytes.
  /// It must throw, not hang, when a rank never comes.
  virtual void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) = 0;

  /// Prepares for all-to-alls, which must not mix with the program's other traffic. All ranks call
  /// it once, while they make their group. It returns where parts must lie, the same on all ranks:
  /// in host memory (Gloo, MPI) or in the GPU's (NCCL).
  virtual DeviceKind connect() { throw_no_all_to_all(); }

  /// Starts an all-to-all and returns; several may be under way. Parts between two ranks are
  /// matched in order and have the same size at both ends, and a rank with no parts makes no call.
  /// `sends` are only read. In device memory it starts behind what is queued on `stream`.
  virtual void start_all_to_all(std::span<const Part> /*sends*/, std::span<const Part> /*receives*/,
                                Stream /*stream*/) {
    throw_no_all_to_all();
  }

  /// Blocks until the oldest all-to-all under way is complete. It must throw `PeerLost`, not hang,
  /// when a rank is gone.
  virtual void finish_all_to_all() { throw_no_all_to_all(); }

  /// Makes `finish_all_to_all` throw, now and from now on. Any thread may call it, at any time.
  /// Without it, closing a group in mid-call waits for the timeout.
  virtual void cancel() noexcept {}

  /// Undoes `connect`, and gives up what is under way: no part is touched once it returns. Where it
  /// can, it makes ranks that wait for this one fail at once.
  virtual void disconnect() noexcept {}

 private:
  [[noreturn]] static void throw_no_all_to_all() {
    throw InvalidArgument(
        "Collective: several hosts and credentials need connect, start_all_to_all and "
        "finish_all_to_all, and this collective does not override them");
  }
};

}  // namespace tokenferry
