#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "device/backend.hpp"

// What the engine tells an observer. No event holds a token, a row or a key.
namespace tokenferry::observe {

using Clock = Deadline::Clock;
using Time = Clock::time_point;

/// Where there is a stamp, the observer replaces `time` by when the device reached it.
struct Moment {
  Time time{};
  device::Event stamp{};
};

struct Interval {
  Moment begin{};
  Moment end{};

  [[nodiscard]] Seconds length() const { return end.time - begin.time; }
};

struct Group {
  std::string id;  ///< The same on all its ranks.
  int rank = 0;
  std::vector<std::vector<int>> hosts;
  std::string device;
  std::int64_t experts = 0;
  bool through_host = false;
  bool sealed = false;
};

struct Joined {
  std::shared_ptr<const Group> group;
};

struct Left {
  std::shared_ptr<const Group> group;
  std::string cause{};  ///< Empty unless the group broke.
};

struct Handshake {
  int rank = 0;
  int peer = 0;
  std::string certificate;  ///< The subject of the peer's.
  std::string fingerprint;
};

struct ExpertCall {
  std::shared_ptr<const Group> group;
  const char* name = nullptr;  ///< "dispatch" or "combine".
  std::int64_t call = 0;
  std::int64_t tokens = 0;
  Interval start{};  ///< The two parts in which the caller does nothing else.
  Interval finish{};

  // The rest is known only where the hosts exchange counts; `received` is empty otherwise.
  Time agreed{};  ///< When the last rank had made the call.
  Moment arrived{};
  Seconds waited{};                        ///< For that rank.
  Seconds network{};                       ///< From then on, between hosts.
  std::int64_t network_bytes = 0;          ///< Sent, after packing.
  std::vector<std::int64_t> received{};    ///< Bytes of rows, by rank.
  std::vector<Seconds> earlier_waits{};    ///< Each rank's `waited` in the call before.
  std::vector<std::int64_t> slots{};       ///< Of a dispatch: from all ranks, by expert.
  std::vector<std::int64_t> rank_slots{};  ///< The same by the rank that got them.
  bool placed = false;                     ///< Whether the dispatch had a placement.

  [[nodiscard]] Time received_at() const { return std::max(arrived.time, start.end.time); }
  /// The time that rows took within the host.
  [[nodiscard]] Seconds local() const {
    const Seconds carried = received_at() - std::max(agreed, start.end.time) - network;
    const Seconds read = finish.end.time - std::max(finish.begin.time, received_at());
    return std::max(carried, Seconds(0)) + std::max(read, Seconds(0));
  }
  [[nodiscard]] std::int64_t local_bytes() const {
    std::int64_t bytes = 0;
    for (const auto& host : group->hosts) {
      if (received.empty() || std::ranges::count(host, group->rank) == 0) continue;
      for (const int rank : host) bytes += received[rank];
    }
    return bytes;
  }
};

struct Transfer {
  const char* name = nullptr;  ///< "save" or "load".
  std::string tenant;
  std::string device;
  Moment ready{};  ///< The work on the caller's stream that it follows.
  Time begun{};
  Time ended{};
  std::int64_t tokens = 0;
  std::int64_t bytes = 0;
  std::int64_t stored_bytes = 0;  ///< Over the host link.
  std::int64_t disk_bytes = 0;    ///< Of those.
  std::int64_t remote_bytes = 0;
  const char* error = nullptr;  ///< "cancelled", "unavailable", "integrity" or "failed".

  [[nodiscard]] Time moving() const { return std::min(std::max(begun, ready.time), ended); }
};

/// Chunks that a lower tier has taken.
struct Written {
  std::string tenant;
  std::string tier;
  std::int64_t chunks = 0;
  std::int64_t bytes = 0;
};

/// A store has forgotten everything.
struct Reset {};

/// A tenant has been erased.
struct Dropped {
  std::string tenant;
  std::map<std::string, std::int64_t> counts;
  bool complete = false;
};

struct Lookup {
  std::string tenant;
  Interval call{};
  std::int64_t tokens = 0;
  std::int64_t hit_tokens = 0;
};

struct Wait {
  const char* name = nullptr;  ///< Of the transfer.
  Interval call{};
};

/// A stage of a request in a serving engine. Only the trace takes it.
struct Served {
  std::string name;
  Time begin{};
  Time end{};
  std::map<std::string, std::int64_t> counts;
};

struct Refusal {
  std::string operation;
  const char* kind = nullptr;  ///< "access" or "integrity".
  std::optional<std::string> tenant{};
  std::string cause{};  ///< Empty with a tenant, whom it might name.
};

struct KeyEvent {
  std::string action;
  std::optional<std::string> tenant{};
  std::string ring{};  ///< The start of its id.
};

struct Alert {
  std::string kind;
  std::string subject;
  std::string message;  ///< It does not repeat the subject.
  bool of_tenant = false;
};

struct Event {
  std::variant<Joined, Left, Handshake, ExpertCall, Transfer, Written, Reset, Dropped, Lookup, Wait,
               Served, Refusal, KeyEvent, Alert>
      body;
  std::shared_ptr<device::Backend> backend{};  ///< That of the stamps.
  Time time = Clock::now();
};

/// What an observer hands events to, on its own thread.
class Sink {
 public:
  virtual ~Sink() = default;

  virtual void take(const Event& event) = 0;
  /// Comes after each round of events, and at least ten times a second. Throws Error on a fault.
  virtual void tick(Time /*now*/) {}
};

}  // namespace tokenferry::observe
