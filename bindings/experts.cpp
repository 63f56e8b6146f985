#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>
#include <utility>

#include "areas.hpp"
#include "core/check.hpp"
#include "plan/placement.hpp"
#include "tokenferry/expert_group.hpp"
#include "torch.hpp"

namespace tokenferry::python {
namespace {

using namespace nb::literals;

using Gather = std::function<nb::bytes(nb::bytes)>;

class PythonCollective final : public Collective {
 public:
  PythonCollective(int rank, int size, const Gather& gather)
      : rank_(rank), size_(size), gather_(gather) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) override {
    const nb::gil_scoped_acquire gil;
    const nb::bytes joined = gather_(nb::bytes(mine.data(), mine.size()));
    if (joined.size() != all.size()) {
      throw Error(
          concat("ExpertGroup: the ranks sent ", joined.size(), " bytes, not ", all.size()));
    }
    std::copy_n(static_cast<const std::byte*>(joined.data()), all.size(), all.begin());
  }

 private:
  int rank_;
  int size_;
  const Gather& gather_;
};

/// Lets Ctrl-C end a wait for other ranks.
void check_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

/// A batch without its tensors, so that a caller can free those before it combines.
struct Route {
  std::shared_ptr<const ep::Routing> routing;
};

class Group {
 public:
  /// `like` is a tensor of the rows' type, on the group's device.
  Group(ExpertGroupOptions options, nb::handle like, int rank, int size, const Gather& gather)
      : device_(view_of("ExpertGroup", "like", like).device),
        group_(make(std::move(options), like, PythonCollective(rank, size, gather))) {}

  auto dispatch(nb::handle x, nb::handle ids, nb::handle weights) {
    const auto x_view = view_of("dispatch", "x", x);
    const auto ids_view = view_of("dispatch", "topk_ids", ids);
    const auto weights_view = view_of("dispatch", "topk_weights", weights);
    const Stream stream = current_stream(device_);
    const Batch batch =
        without_gil([&] { return group_.dispatch(x_view, ids_view, weights_view, stream); });
    return nb::make_tuple(object_of(batch.x), object_of(batch.offsets), object_of(batch.counts),
                          object_of(batch.weights), batch.group_tokens, Route{batch.routing});
  }

  nb::object combine(nb::handle expert_out, const Route& route, bool weighted) {
    const auto view = view_of("combine", "expert_out", expert_out);
    const CombineOptions options{weighted, current_stream(device_)};
    Batch batch;
    batch.routing = route.routing;
    return object_of(without_gil([&] { return group_.combine(view, batch, options); }));
  }

  ExpertGroup& operator*() { return group_; }

 private:
  static ExpertGroup make(ExpertGroupOptions options, nb::handle like,
                          PythonCollective&& collective) {
    const auto view = view_of("ExpertGroup", "like", like);
    options.dtype = view.dtype;
    options.device = view.device;
    options.allocator = torch_allocator(like);
    options.interrupt = check_signals;
    return without_gil([&] { return ExpertGroup(std::move(options), collective); });
  }

  Device device_;
  ExpertGroup group_;
};

std::map<std::string, std::int64_t> stats_of(Group& group) {
  const auto stats = (*group).stats();
  return {{"buffer_bytes", stats.buffer_bytes},
          {"replies_sent", stats.replies_sent},
          {"replies_received", stats.replies_received},
          {"through_host", stats.through_host}};
}

}  // namespace

void bind_experts(nb::module_& module) {
  using Options = ExpertGroupOptions;
  nb::class_<Options>(module, "ExpertGroupOptions")
      .def(nb::init<>())
      .def_rw("num_experts", &Options::num_experts)
      .def_rw("hidden", &Options::hidden)
      .def_rw("top_k", &Options::top_k)
      .def_rw("max_tokens", &Options::max_tokens)
      .def_prop_rw(
          "timeout_seconds", [](const Options& self) { return self.timeout.count(); },
          [](Options& self, double seconds) {
            self.timeout = std::chrono::duration<double>(seconds);
          })
      .def_rw("invariant", &Options::invariant)
      .def_rw("expert_alignment", &Options::expert_alignment);

  module.def(
      "expert_run",
      [](int experts, int ranks, int rank) {
        require_range("expert_run", "rank", rank, 0, ranks - 1);
        const plan::Placement placement{experts, ranks};
        return std::pair(placement.first(rank), placement.count(rank));
      },
      "experts"_a, "ranks"_a, "rank"_a, "A rank's first expert, and how many it has.");

  const nb::class_<Route> route(module, "Route");

  const nb::call_guard<nb::gil_scoped_release> no_gil;
  nb::class_<Group>(module, "ExpertGroup")
      .def(nb::init<Options, nb::handle, int, int, const Gather&>(), "options"_a, "like"_a,
           "rank"_a, "size"_a, "gather"_a)
      .def("local_experts", [](Group& self) { return (*self).local_experts(); })
      .def("dispatch", &Group::dispatch, "x"_a.none(), "topk_ids"_a.none(), "topk_weights"_a.none(),
           nb::sig("def dispatch(self, x: object, topk_ids: object, topk_weights: object) -> "
                   "tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, int, Route]"))
      .def("combine", &Group::combine, "expert_out"_a.none(), "route"_a, "weighted"_a,
           nb::sig("def combine(self, expert_out: object, route: Route, weighted: bool) -> "
                   "torch.Tensor"))
      .def(
          "check", [](Group& self) { (*self).check(); }, no_gil)
      .def("stats", stats_of, no_gil)
      .def("close", [](Group& self) { (*self).close(); }, no_gil);
}

}  // namespace tokenferry::python
