#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/call_lock.hpp"
#include "ep/context.hpp"
#include "ep/exchange.hpp"

namespace tokenferry::ep {

/// How a call starts.
struct Start {
  Stream stream{};
  bool deferred = false;           ///< Whether the caller has other work before `finish`.
  std::shared_ptr<void> inputs{};  ///< Held until then.
};

/// One rank of a group. Each call starts an operation, and `finish` gives its outcome; between the
/// two its rows travel. Only a group on several hosts runs kernels for it meanwhile.
class Engine {
 public:
  using Handle = std::shared_ptr<Operation>;

  Engine(ExpertGroupOptions options, const std::shared_ptr<Collective>& collective,
         Tuning tuning = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  [[nodiscard]] const Shape& shape() const { return shape_; }

  Handle dispatch(const DispatchRequest& request, Start start);
  /// Sends a row of each plane for each token where its dispatch went.
  Handle scatter(const Followup& request, Start start) {
    return follow(Call::scatter, request, std::move(start));
  }
  /// Adds up, for each token, its rows of each plane.
  Handle combine(const Followup& request, Start start) {
    return follow(Call::combine, request, std::move(start));
  }
  Outcome finish(const Handle& handle, Stream stream);

  std::shared_ptr<const PlacementMap> map_placement(
      const std::vector<std::vector<std::int64_t>>& placement);
  /// A static group's routing, from the tensors of one.
  std::shared_ptr<const Routing> rebuild_routing(std::int64_t tokens, Tensor exports, Tensor lists);
  /// A static group's rows of a batch, and bytes of `Routing::lists`.
  std::pair<std::int64_t, std::int64_t> fixed_sizes();
  int parts(std::int64_t tokens);
  void choose(std::vector<Choice> choices);

  /// Ends a group of several ranks, so that none waits for calls that this one will not make.
  void abandon(const std::string& why);
  void check();
  ExpertGroupStats stats();
  std::vector<std::int64_t> expert_counts(bool reset);
  std::vector<std::vector<int>> hosts();
  std::vector<Flight> flights();
  /// The group's link if it is UCX, for measuring the network while no call is under way.
  [[nodiscard]] std::weak_ptr<Collective> ucx() const { return ucx_; }
  void close();

 private:
  struct Resources;  // What `close` frees.

  Resources& held(const char* operation);
  Resources& usable(const char* operation);
  [[nodiscard]] std::shared_ptr<Routing> make_routing(std::int64_t tokens) const;
  Handle follow(Call call, const Followup& request, Start start);
  template <class Send>
  void begin(const Handle& handle, Start start, const Send& send);
  void make_room(const Operation& operation, Stream stream);
  void conclude(const Handle& handle, Stream stream, bool wanted);

  ExpertGroupOptions options_;
  Tuning tuning_;
  Shape shape_;
  std::shared_ptr<const void> identity_ = std::make_shared<char>();
  std::weak_ptr<Collective> ucx_;
  CallLock mutex_;
  std::unique_ptr<Resources> held_;
};

}  // namespace tokenferry::ep
