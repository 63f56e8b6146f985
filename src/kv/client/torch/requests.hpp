#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/request_queue.hpp"

// A store whose device only PyTorch can drive. Each mover leaves requests for a Python thread, its
// worker, which answers one before it takes the next.
namespace tokenferry::kv::torch {

/// An object of the framework's. Any thread may drop it.
using Handle = std::shared_ptr<void>;

/// A worker has this many slots, each a buffer on the device and one in pinned host memory.
inline constexpr int kSlots = 4;

/// How a piece lies in a slot.
struct SlotLayout {
  /// Where one tensor's pages are in the slot. Those of a chunk follow each other.
  struct Part {
    void* pages;  ///< The `data` of the tensor's view.
    std::int64_t offset;
    std::int64_t chunk_stride;
  };

  std::int64_t bytes = 0;
  std::int64_t chunks = 0;
  std::int64_t chunk_pages = 0;
  /// Where its pages are among the transfer's ids.
  std::int64_t first_id = 0;
  std::int64_t end_id = 0;
  std::int64_t skipped = 0;  ///< Pages at its start that a load leaves out.
  std::vector<Part> parts;
};

struct DeviceRequest : QueuedRequest {
  enum class Kind : std::uint8_t {
    pin,     ///< Lets the device reach `memory[0]`, if it can. Answers 1 if so.
    unpin,   ///< Undoes that.
    stage,   ///< Makes slots of `layout.bytes`. Answers with the host's buffers, and their address.
    begin,   ///< Takes `ids`. No page is touched until `ready` has passed.
    load,    ///< Queues a piece into its pages. Answers with an event behind that.
    save,    ///< Queues a piece out of its pages. Answers with an event behind their use.
    reach,   ///< Waits for the last copy between the host and `slot`.
    finish,  ///< Waits for all that is queued.
  };

  explicit DeviceRequest(Kind kind, int slot = 0) : kind(kind), slot(slot) {}

  Kind kind;
  int slot;
  SlotLayout layout;
  /// The runs of the pool that a piece is copied from or to. Without any it is the slot's buffer.
  std::vector<std::span<std::byte>> memory;
  std::vector<std::int32_t> ids;
  Handle ready;

  // The answer.
  Handle handle;
  std::uintptr_t number = 0;
};

class DeviceQueue : public RequestQueue<DeviceRequest> {
 public:
  /// Returns the request with its answer. Throws Error if it fails, or after `timeout`.
  std::shared_ptr<DeviceRequest> run(std::shared_ptr<DeviceRequest> request, Seconds timeout) {
    post(request);
    if (request->answered(timeout) || (!withdraw(request) && request->answered())) return request;
    throw Error(concat("the device did not finish its work in ", timeout.count(), " s"));
  }
};

/// What the framework gives a store.
struct Workers {
  std::string device;
  int numa_node = -1;
  /// One for each mover: saves, loads, loads from lower tiers if there are any, and short loads
  /// if they may pass.
  std::vector<std::shared_ptr<DeviceQueue>> queues;
};

/// What an event of such a store points to.
struct Mark {
  Handle event;  ///< The framework's, for streams to wait on. Null if there is no need.
  std::shared_ptr<DeviceRequest>
      finish;  ///< For the host: the mark has passed once this is answered.
};

}  // namespace tokenferry::kv::torch
