#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <barrier>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "stand_in/stand_in.hpp"
#include "tokenferry/collective.hpp"

namespace tokenferry::testing {

/// One of several ranks that are threads.
class ThreadRank final : public Collective {
 public:
  using Bytes = std::vector<std::byte>;

  struct Room {
    explicit Room(int ranks) : barrier(ranks), offers(ranks), ended(ranks) {}
    std::barrier<> barrier;
    std::vector<std::span<const std::byte>> offers;

    std::mutex mutex;
    std::condition_variable changed;
    std::map<std::array<int, 3>, std::deque<Bytes>> mail;  // By connection, sender and receiver.
    std::vector<int> ended;  // The last connection that each rank has left.
  };

  /// If set, all-to-alls carry the memory of this GPU.
  std::optional<stand_in::Gpu> gpu;
  /// Sees each part that this rank sends, and may change it.
  std::function<void(int to, Bytes& part)> tap;
  /// Counts the all-to-alls.
  int started = 0;

  ThreadRank(Room& room, int rank) : room_(room), rank_(rank) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return static_cast<int>(room_.offers.size()); }

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) override {
    room_.offers[rank_] = mine;
    meet();
    auto out = all.begin();
    for (const auto offer : room_.offers) out = std::ranges::copy(offer, out).out;
    meet();
  }

  DeviceKind connect() override {
    ++connection_;
    awaited_.clear();
    return gpu ? DeviceKind::cuda : DeviceKind::cpu;
  }

  void start_all_to_all(std::span<const Part> sends, std::span<const Part> receives,
                        Stream stream) override {
    ++started;
    if (gpu) gpu->synchronize(stream);
    for (const auto& [to, bytes] : sends) {
      Bytes part(bytes.size());
      copy(part.data(), bytes.data(), bytes.size());
      if (tap) tap(to, part);
      const std::scoped_lock lock(room_.mutex);
      room_.mail[{connection_, rank_, to}].push_back(std::move(part));
    }
    room_.changed.notify_all();
    awaited_.emplace_back(receives.begin(), receives.end());
  }

  /// A part that is too short leaves the rest of its place as it was.
  void finish_all_to_all() override {
    std::unique_lock lock(room_.mutex);
    for (const Part& part : awaited_.front()) {
      auto& box = room_.mail[{connection_, part.rank, rank_}];
      room_.changed.wait(lock,
                         [&] { return !box.empty() || room_.ended[part.rank] >= connection_; });
      if (box.empty()) throw PeerLost("a rank left", {part.rank});
      copy(part.bytes.data(), box.front().data(), std::min(box.front().size(), part.bytes.size()));
      box.pop_front();
    }
    awaited_.pop_front();
  }

  void disconnect() noexcept override { leave(connection_); }

  /// Ranks that wait for this one, on connections up to `last`, get `PeerLost`.
  void leave(int last = std::numeric_limits<int>::max()) {
    const std::scoped_lock lock(room_.mutex);
    room_.ended[rank_] = last;
    room_.changed.notify_all();
  }

  /// A pointer that owns nothing.
  std::shared_ptr<Collective> shared() { return {std::shared_ptr<void>(), this}; }

  void meet() { room_.barrier.arrive_and_wait(); }

 private:
  void copy(std::byte* to, const std::byte* from, std::size_t bytes) const {
    if (gpu) {
      stand_in::copy_now(to, from, bytes);
    } else {
      std::copy_n(from, bytes, to);
    }
  }

  Room& room_;
  int rank_;
  int connection_ = 0;
  std::deque<std::vector<Part>> awaited_;
};

inline void run_ranks(int ranks, const std::function<void(ThreadRank&)>& body) {
  ThreadRank::Room room(ranks);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      ThreadRank self(room, rank);
      try {
        body(self);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << rank << ": " << error.what();
      }
      self.leave();
      room.barrier.arrive_and_drop();
    });
  }
}

}  // namespace tokenferry::testing
