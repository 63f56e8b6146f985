#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "core/deadline.hpp"
#include "fabric/network/ucx/library.hpp"
#include "tokenferry/collective.hpp"

namespace tokenferry::fabric::ucx {

struct LinkOptions {
  int rank;
  int size;
  Seconds timeout;
  /// Called every few milliseconds of a long wait, except on a `Worker`'s thread. It may throw.
  std::function<void()> interrupt;
};

/// All-to-alls as tagged messages of one UCX worker. It has no thread: bytes move while a caller
/// is inside it.
///
/// Beyond what `Collective` promises, a part may always lie in host memory, and one of the wrong
/// size is an IntegrityError. It knows no streams, so parts must be ready when they are passed.
class Link final : public Collective {
 public:
  /// Starts to listen.
  Link(const Library& ucp, std::shared_ptr<Context> context, LinkOptions options);
  ~Link() override { disconnect(); }

  /// What the other ranks pass to `reach`.
  [[nodiscard]] std::vector<std::byte> address() const;
  void reach(int rank, const std::byte* address);
  /// Trades a byte with each rank, since `reach` only finds a route. Throws PeerLost, and
  /// disconnects, unless all answer within `patience`.
  void greet(Seconds patience);
  /// Lets parts lie in a GPU's memory too.
  void carry(DeviceKind memory) { memory_ = memory; }

  [[nodiscard]] int rank() const override { return options_.rank; }
  [[nodiscard]] int size() const override { return options_.size; }
  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) override;
  DeviceKind connect() override { return memory_; }
  void start_all_to_all(std::span<const Part> sends, std::span<const Part> receives,
                        Stream stream) override;
  void finish_all_to_all() override { finish_within(options_.timeout); }
  void cancel() noexcept override { cancelled_ = true; }
  void disconnect() noexcept override;

  /// As `start_all_to_all`, but a part may be shorter than its place at the receiver.
  void start_any_size(std::span<const Part> sends, std::span<const Part> receives);
  /// The size of the last part that came from `rank`.
  [[nodiscard]] std::size_t last_size(int rank) const { return peers_[rank].last_size; }
  /// Moves the bytes that can move without waiting.
  void progress();

 private:
  /// A rank's last message: one more than each rank whose loss makes it leave, and then zeros.
  using Goodbye = std::array<std::int32_t, 16>;

  struct Peer {
    Endpoint* endpoint = nullptr;
    bool broken = false;  ///< The connection has failed.
    bool left = false;    ///< Its goodbye has arrived.
    void* goodbye_request = nullptr;
    Goodbye goodbye{};
    std::size_t last_size = 0;
  };

  /// A send or a receive that is not complete. Without a request it has failed.
  struct Transfer {
    int rank;
    void* request;
    Status status;
    bool receives;
    std::size_t least_bytes;  ///< Of a receive.
  };
  using Transfers = std::vector<Transfer>;

  /// A receive has `least_bytes`.
  static void add(Transfers& transfers, int rank, void* result,
                  std::optional<std::size_t> least_bytes = {});
  void start(std::span<const Part> sends, std::span<const Part> receives, bool any_size);
  void finish_within(Seconds timeout);
  Status test(const Transfer& transfer);
  /// Drops those that have succeeded, and returns whether none is left.
  bool reap(Transfers& transfers);
  /// Until something may have happened, or for a few milliseconds.
  void sleep();
  void read_goodbyes();
  void throw_if_failed(const Transfers& transfers, Seconds timeout, const Deadline& deadline,
                       std::optional<Deadline>& grace);
  [[nodiscard]] std::vector<int> lost_ranks(const Transfers& transfers) const;
  [[noreturn]] void report(std::vector<int> ranks, const std::string& what);
  /// Makes progress until all have succeeded or failed, or for `patience`.
  void settle(Transfers& transfers, Seconds patience);

  const Library& ucp_;
  std::shared_ptr<Context> context_;
  LinkOptions options_;
  DeviceKind memory_ = DeviceKind::cpu;
  Worker* worker_ = nullptr;
  int events_ = -1;  // The worker's descriptor.
  std::vector<Peer> peers_;
  std::deque<Transfers> started_;
  Goodbye goodbye_{};
  std::atomic<bool> cancelled_ = false;
};

}  // namespace tokenferry::fabric::ucx
