#pragma once

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/deadline.hpp"

// A store whose device only a framework can drive. The engine never calls the framework: it leaves
// orders for the framework's threads, the porters, and so keeps its deadlines whatever they do.
namespace tokenferry::kv::hosted {

/// An object of the framework's. Any thread may drop it.
using Handle = std::shared_ptr<void>;

/// A porter has this many slots, each a buffer on the device and one in pinned host memory.
inline constexpr int kSlots = 4;

/// A piece is one layer of consecutive chunks, on its way through a slot.
struct Piece {
  /// Where one tensor's pages are in the slot. Those of a chunk follow each other.
  struct Part {
    void* pages;  ///< The `data` of the tensor's view.
    std::int64_t offset;
    std::int64_t chunk_stride;
  };

  std::int64_t bytes = 0;
  std::int64_t chunks = 0;
  std::int64_t chunk_pages = 0;
  /// Its first page's place among the transfer's ids. Pages outside of those are left out.
  std::int64_t first_id = 0;
  std::vector<Part> parts;
};

struct Order {
  enum class Kind : std::uint8_t {
    pin,     ///< Lets the device reach `memory[0]`, if it can. Answers 1 if so.
    unpin,   ///< Undoes that.
    stage,   ///< Makes slots of `piece.bytes`. Answers with the host's buffers, and their address.
    begin,   ///< Takes `ids`. No page is touched until `ready` has passed.
    load,    ///< Queues a piece into its pages. Answers with an event behind that.
    save,    ///< Queues a piece out of its pages. Answers with an event behind their use.
    reach,   ///< Waits for the last copy between the host and `slot`.
    finish,  ///< Waits for all that is queued.
  };

  explicit Order(Kind kind, int slot = 0) : kind(kind), slot(slot) {}

  Kind kind;
  int slot;
  Piece piece;
  /// The runs of the pool that a piece is copied from or to. Without any it is the slot's buffer.
  std::vector<std::span<std::byte>> memory;
  std::vector<std::int32_t> ids;
  Handle ready;
};

struct Answer {
  Handle handle{};
  std::uintptr_t number = 0;
  std::optional<std::string> failure{};
};

/// The orders of one porter, who answers each before taking the next.
class Orders {
 public:
  struct Posted {
    Order order;
    std::optional<Answer> answer{};
  };
  using Receipt = std::shared_ptr<Posted>;

  // For the engine. Each throws Error for an order that has failed.
  Receipt post(Order order);
  bool answered(const Receipt& receipt, Seconds patience = {});
  /// Also throws after `timeout`.
  Answer run(Order order, Seconds timeout);

  // For the porter.
  /// Blocks. The order is valid until it is answered, and null once the queue is closed.
  const Order* next();
  void answer(Answer answer);
  /// Fails every order that has not been taken, and all later ones.
  void close();

 private:
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable answered_;
  std::deque<Receipt> waiting_;
  Receipt taken_;
  bool closed_ = false;
};

/// What the framework gives a store.
struct Porters {
  std::string device;
  int numa_node = -1;
  /// One for each mover: saves, loads, loads from lower tiers if there are any, and short loads
  /// if they may pass.
  std::vector<std::shared_ptr<Orders>> orders;
};

/// What an event of such a store points to.
struct Mark {
  Handle event;  ///< The framework's, for streams to wait on. Null if there is no need.
  std::shared_ptr<Orders> orders;
  Orders::Receipt finish;  ///< For the host: the mark has passed once this is answered.
};

}  // namespace tokenferry::kv::hosted
