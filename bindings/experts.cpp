#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <map>
#include <utility>

#include "areas.hpp"
#include "collective.hpp"
#include "core/check.hpp"
#include "ep/engine.hpp"
#include "expert_handles.hpp"
#include "process_owned.hpp"
#include "torch.hpp"
#include "ucx.hpp"

namespace tokenferry::python {
namespace {

using Objects = nb::typed<nb::tuple, nb::object, nb::ellipsis>;

/// Lets Ctrl-C end a wait for other ranks.
void check_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

std::optional<TensorView> view_if_any(const char* operation, const char* name, nb::handle tensor) {
  return tensor.is_none() ? std::nullopt : std::optional(view_of(operation, name, tensor));
}

// What Python holds for the engine, and cannot look into.
struct Route {
  std::shared_ptr<const ep::Routing> routing;
};
struct Call {
  ep::Engine::Handle handle;
};

struct DispatchFlags {
  bool fp8;
  bool power_of_two;
  bool with_slots;
  bool zeroes_tail;
  int parts;
  bool int8;
};

class Group {
 public:
  /// `like` is a tensor of the rows' type, on the group's device.
  Group(ExpertGroupOptions options, const ep::Tuning& tuning, nb::handle like, nb::handle ranks) {
    const auto view = view_of("ExpertGroup", "like", like);
    options.dtype = view.dtype;
    options.device = device_ = view.device;
    options.allocator = torch_allocator(like);
    options.interrupt = check_signals;
    const auto collective = collective_of(ranks);
    engine_.reset(
        without_gil([&] { return std::make_unique<ep::Engine>(options, collective, tuning); }));
  }
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  // The engine's worker may need the GIL to finish.
  ~Group() {
    without_gil([&] { engine_.reset(); });
  }

  /// `inputs` is (x, scales or None, ids, weights).
  Call dispatch(const Objects& inputs, DispatchFlags flags, const PlacementMap* placement_map,
                bool deferred) {
    ep::DispatchRequest request{view_of("dispatch", "x", inputs[0]),
                                view_of("dispatch", "topk_ids", inputs[2]),
                                view_of("dispatch", "topk_weights", inputs[3]),
                                view_if_any("dispatch", "x's scales", inputs[1]),
                                flags.fp8,
                                flags.power_of_two,
                                flags.with_slots,
                                flags.zeroes_tail,
                                flags.parts,
                                placement_map != nullptr ? placement_map->placement_map : nullptr};
    request.int8 = flags.int8;
    const ep::Start start{current_stream(device_), deferred, share(inputs)};
    return {without_gil([&] { return engine_->dispatch(request, start); })};
  }

  /// `batch` is (rows, scales or None, counts, running counts or None), as in `ep::PaddedBatch`.
  Call dispatch_padded(nb::handle x, nb::handle ids, const Objects& batch, bool power_of_two) {
    ep::DispatchRequest request{
        view_of("dispatch", "x", x), view_of("dispatch", "topk_ids", ids), {}};
    request.padded = {view_of("dispatch", "rows", batch[0]),
                      view_if_any("dispatch", "scales", batch[1]),
                      view_of("dispatch", "counts", batch[2]),
                      view_if_any("dispatch", "the running counts", batch[3])};
    request.fp8 = request.padded->scales.has_value();
    request.power_of_two = power_of_two;
    const ep::Start start{current_stream(device_), true, share(batch)};
    return {without_gil([&] { return engine_->dispatch(request, start); })};
  }

  Call combine_padded(const Route& route, nb::handle rows, nb::handle ids, nb::handle weights,
                      nb::handle out) {
    ep::Followup request{route.routing,
                         {view_of("combine", "expert_out", rows)},
                         true,
                         view_of("combine", "out", out)};
    request.late_weights = {view_of("combine", "topk_ids", ids),
                            view_of("combine", "topk_weights", weights)};
    const ep::Start start{current_stream(device_), true, share(nb::make_tuple(rows, out))};
    return {without_gil([&] { return engine_->combine(request, start); })};
  }

  template <bool kSums>
  Call follow(const Route& route, const Objects& planes, bool weighted, nb::handle extra,
              bool any_rows, bool deferred) {
    const char* operation = kSums ? "combine" : "dispatch";
    ep::Followup request{
        route.routing, {}, weighted, view_if_any(operation, "out", extra), any_rows};
    for (const nb::handle plane : planes) {
      request.planes.push_back(view_of(operation, kSums ? "expert_out" : "x", plane));
    }
    const ep::Start start{current_stream(device_), deferred, share(nb::make_tuple(planes, extra))};
    return {without_gil([&] {
      return kSums ? engine_->combine(request, start) : engine_->scatter(request, start);
    })};
  }

  ep::Outcome finish(const Call& call) {
    const Stream stream = current_stream(device_);
    return without_gil([&] { return engine_->finish(call.handle, stream); });
  }

  Route rebuild_routing(nb::handle exports, nb::handle lists) {
    const Tensor first{view_of("combine", "batch", exports), share(exports)};
    const Tensor second{view_of("combine", "batch", lists), share(lists)};
    return {without_gil([&] { return engine_->rebuild_routing(first.shape[0], first, second); })};
  }

  ep::Engine* operator->() { return &*engine_; }
  void close() {
    if (!engine_.inherited()) engine_->close();
  }

 private:
  Device device_;
  ProcessOwned<ep::Engine> engine_{"ExpertGroup"};
};

std::map<std::string, std::int64_t> group_stats(Group& group) {
  const auto stats = group->stats();
  return {{"buffer_bytes", stats.buffer_bytes},         {"replies_sent", stats.replies_sent},
          {"replies_received", stats.replies_received}, {"copied_calls", stats.copied_calls},
          {"network_bytes", stats.network_bytes},       {"through_host", stats.through_host}};
}

void bind_options(nb::module_& module) {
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
      .def_rw("expert_alignment", &Options::expert_alignment)
      .def_rw("static_shapes", &Options::static_shapes)
      .def_rw("max_rows", &Options::max_rows)
      .def_rw("credentials", &Options::credentials);
  bind_ucx(module);
  nb::class_<ep::Tuning>(module, "Tuning")
      .def(nb::init<>())
      .def_rw("expert_rows", &ep::Tuning::expert_rows)
      .def_rw("host_name", &ep::Tuning::host_name)
      .def_rw("ucx", &ep::Tuning::ucx)
      .def_rw("ucx_library", &ep::Tuning::ucx_library);
}

void bind_results(nb::module_& module) {
  using ep::Outcome;
  const nb::class_<Call> call(module, "Call");
  const nb::class_<PlacementMap> placement_map(module, "PlacementMap");
  nb::class_<Route>(module, "Route")
      .def_prop_ro("tokens", [](const Route& self) { return self.routing->tokens; })
      .def_prop_ro("group_tokens",
                   [](const Route& self) { return self.routing->layout.group_tokens; })
      .def_prop_ro("parts", [](const Route& self) { return self.routing->layout.parts; })
      .def(
          "tensors",
          [](const Route& self) {
            return std::pair(object_of(self.routing->exports), object_of(self.routing->lists));
          },
          nb::sig("def tensors(self) -> tuple[torch.Tensor, torch.Tensor]"));
  nb::class_<Outcome> outcome(module, "Outcome");
  for (const auto& [name, field] :
       {std::pair("weights", &Outcome::weights), std::pair("offsets", &Outcome::offsets),
        std::pair("counts", &Outcome::counts), std::pair("slots", &Outcome::slots)}) {
    outcome.def_prop_ro(
        name, [member = field](const Outcome& self) { return object_of(self.*member); },
        nb::sig(concat("def ", name, "(self) -> torch.Tensor").c_str()));
  }
  outcome.def_prop_ro("route", [](const Outcome& self) { return Route{self.routing}; })
      .def_prop_ro(
          "planes",
          [](const Outcome& self) {
            nb::list planes;
            for (const Tensor& plane : self.planes) planes.append(object_of(plane));
            return planes;
          },
          nb::sig("def planes(self) -> list[torch.Tensor]"));
}

}  // namespace

void bind_experts(nb::module_& module) {
  bind_options(module);
  bind_results(module);
  module.attr("MOST_PARTS") = ep::kMostParts;
  module.def(
      "expert_run",
      [](int experts, int ranks, int rank) {
        require_range("expert_run", "rank", rank, 0, ranks - 1);
        const plan::Placement placement{experts, ranks};
        return std::pair(placement.first(rank), placement.count(rank));
      },
      "experts"_a, "ranks"_a, "rank"_a, "A rank's first expert, and how many it has.");

  using Lists = std::vector<std::vector<std::int64_t>>;
  using Choices = std::vector<std::tuple<std::int64_t, bool, bool>>;
  nb::class_<Group> group(module, "ExpertGroup", nb::is_weak_referenceable());
  for (const auto& [name, follow] :
       {std::pair("scatter", &Group::follow<false>), std::pair("combine", &Group::follow<true>)}) {
    group.def(name, follow, "route"_a, "planes"_a, "weighted"_a = false, "extra"_a = nb::none(),
              "any_rows"_a = false, "deferred"_a = false);
  }
  group.def(nb::init<ExpertGroupOptions, const ep::Tuning&, nb::handle, nb::handle>())
      .def(
          "dispatch",
          [](Group& self, const Objects& inputs, bool fp8, bool power_of_two, bool with_slots,
             bool zeroes_tail, int parts, const PlacementMap* placement_map, bool deferred,
             bool int8) {
            return self.dispatch(inputs, {fp8, power_of_two, with_slots, zeroes_tail, parts, int8},
                                 placement_map, deferred);
          },
          "inputs"_a, "fp8"_a = false, "power_of_two"_a = false, "with_slots"_a = false,
          "zeroes_tail"_a = false, "parts"_a = 1, "placement_map"_a = nb::none(),
          "deferred"_a = false, "int8"_a = false)
      .def("dispatch_padded", &Group::dispatch_padded)
      .def("combine_padded", &Group::combine_padded)
      .def("finish", &Group::finish)
      .def("rebuild_routing", &Group::rebuild_routing)
      .def(
          "map_placement",
          [](Group& self, const Lists& lists) { return PlacementMap{self->map_placement(lists)}; },
          kNoGil)
      .def(
          "fixed_sizes", [](Group& self) { return self->fixed_sizes(); }, kNoGil)
      .def(
          "parts", [](Group& self, std::int64_t tokens) { return self->parts(tokens); }, kNoGil)
      .def(
          "choose",
          [](Group& self, const Choices& rows) {
            std::vector<ep::Choice> choices;
            for (const auto& [tokens, relay, pack] : rows) choices.push_back({tokens, relay, pack});
            self->choose(std::move(choices));
          },
          kNoGil)
      .def(
          "hosts", [](Group& self) { return self->hosts(); }, kNoGil)
      .def(
          "expert_counts", [](Group& self, bool reset) { return self->expert_counts(reset); },
          kNoGil)
      .def(
          "abandon", [](Group& self, const std::string& why) { self->abandon(why); }, kNoGil)
      .def(
          "check", [](Group& self) { self->check(); }, kNoGil)
      .def("ucx_link",
           [](Group& self) {
             return self->ucx().expired() ? std::nullopt : std::optional(UcxLink{self->ucx()});
           })
      .def(
          "flights", [](Group& self) { return self->flights(); }, kNoGil)
      .def("stats", group_stats, kNoGil)
      .def("close", &Group::close, kNoGil);
}

}  // namespace tokenferry::python
