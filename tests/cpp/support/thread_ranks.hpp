#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <barrier>
#include <exception>
#include <functional>
#include <thread>
#include <vector>

#include "tokenferry/collective.hpp"

namespace tokenferry::testing {

/// One of several ranks that are threads.
class ThreadRank final : public Collective {
 public:
  struct Room {
    explicit Room(int ranks) : barrier(ranks), offers(ranks) {}
    std::barrier<> barrier;
    std::vector<std::span<const std::byte>> offers;
  };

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

  void meet() { room_.barrier.arrive_and_wait(); }

 private:
  Room& room_;
  int rank_;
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
      room.barrier.arrive_and_drop();
    });
  }
}

}  // namespace tokenferry::testing
