#include "ep/torch/router.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

#include "areas.hpp"
#include "collective.hpp"
#include "core/check.hpp"
#include "expert_handles.hpp"
#include "fabric/local/local_exchange.hpp"
#include "torch.hpp"

namespace tokenferry::python {
namespace {

/// A tensor on any device: an empty one of its type on the CPU, and its shape.
using Outline = std::pair<nb::object, std::vector<std::int64_t>>;

TensorView outlined(const char* operation, const char* name, const Outline& outline) {
  static std::byte unread{};
  const auto& [blank, shape] = outline;
  require_range(operation, concat("the dimensions of ", name).c_str(), std::ssize(shape), 0,
                TensorView::kMaxDims);
  return TensorView::contiguous(&unread, view_of(operation, name, blank).dtype, shape);
}

std::optional<TensorView> outlined(const char* operation, const char* name,
                                   const std::optional<Outline>& outline) {
  return outline ? std::optional(outlined(operation, name, *outline)) : std::nullopt;
}

template <class Item>
void fill(nb::handle tensor, const std::vector<Item>& items) {
  const TensorView view = view_of("dispatch", "a list", tensor);
  const auto bytes = std::as_bytes(std::span(items));
  if (view.device != Device{} || view.dims != 1 ||
      view.elements() * view.dtype.bytes() != std::ssize(bytes)) {
    refuse("dispatch", "a list needs ", bytes.size(), " bytes of host memory");
  }
  std::ranges::copy(bytes, static_cast<std::byte*>(view.data));
}

using PeerTensors = std::vector<std::pair<int, nb::handle>>;

ep::Router::Parts host_parts(const PeerTensors& tensors) {
  ep::Router::Parts parts;
  for (const auto& [rank, tensor] : tensors) {
    const TensorView view = view_of("dispatch", "a peer's rows", tensor);
    if (view.device != Device{} || !nb::cast<bool>(tensor.attr("is_contiguous")()))
      refuse("dispatch", "a peer's rows must be contiguous host memory");
    const auto bytes = static_cast<std::size_t>(view.elements() * view.dtype.bytes());
    parts.push_back({rank, {static_cast<std::byte*>(view.data), bytes}});
  }
  return parts;
}

template <class Class>
void add_slice(nb::class_<Class>& type, const char* name, ep::Slice Class::* member) {
  type.def_prop_ro(name, [member](const Class& self) {
    return nb::slice((self.*member).first, (self.*member).first + (self.*member).count);
  });
}

void bind_gather_plan(nb::module_& module) {
  using ep::Hop, ep::GatherPlan, ep::SumTile, ep::Direction;
  nb::class_<SumTile> tile(module, "SumTile");
  tile.def_ro("first", &SumTile::first).def_ro("lengths", &SumTile::lengths);
  add_slice(tile, "own", &SumTile::own);
  add_slice(tile, "arrived", &SumTile::arrived);
  add_slice(tile, "order", &SumTile::order);
  add_slice(tile, "weights", &SumTile::weights);
  add_slice(tile, "positions", &SumTile::positions);
  nb::class_<Hop>(module, "Hop")
      .def_ro("sent", &Hop::sent)
      .def_ro("received", &Hop::received)
      .def_ro("first_row", &Hop::first_row)
      .def_ro("sums", &Hop::sums)
      .def_prop_ro("rows", [](const Hop& self) -> std::optional<nb::slice> {
        if (!self.rows) return std::nullopt;
        return nb::slice(self.rows->first, self.rows->first + self.rows->count);
      });
  nb::class_<Direction>(module, "Direction")
      .def_ro("hops", &Direction::hops)
      .def_ro("pool_rows", &Direction::pool_rows);
  nb::class_<GatherPlan> gather_plan(module, "GatherPlan");
  add_slice(gather_plan, "sources", &GatherPlan::sources);
  add_slice(gather_plan, "weights", &GatherPlan::weights);
  add_slice(gather_plan, "slots", &GatherPlan::slots);
  add_slice(gather_plan, "offsets", &GatherPlan::offsets);
  add_slice(gather_plan, "counts", &GatherPlan::counts);
  gather_plan.def_ro("out", &GatherPlan::out)
      .def_ro("back", &GatherPlan::back)
      .def_ro("totals", &GatherPlan::totals)
      .def_prop_ro("tokens", [](const GatherPlan& self) { return self.tokens; })
      .def_prop_ro("group_tokens", [](const GatherPlan& self) { return self.layout.group_tokens; })
      .def_prop_ro("parts", [](const GatherPlan& self) { return self.layout.parts; })
      .def_prop_ro("padded", [](const GatherPlan& self) { return self.layout.padded; })
      .def_prop_ro("sizes",
                   [](const GatherPlan& self) {
                     return std::pair(self.indices.size(), self.factors.size());
                   })
      .def("fill", [](const GatherPlan& self, nb::handle indices, nb::handle factors) {
        fill(indices, self.indices);
        fill(factors, self.factors);
      });
}

/// Makes CPU tensors from memory that earlier ones have left.
struct Recycler {
  Allocator allocate;
};

void bind_calls(nb::class_<ep::Router>& router) {
  using ep::PendingCall, ep::Router;
  router
      .def(
          "dispatch",
          [](const Router& self, const Outline& x, const std::optional<Outline>& scales,
             const Outline& ids, const Outline& weights, bool fp8, int parts,
             const PlacementMap* placement_map, bool int8) {
            return self.dispatch(
                {.x = outlined("dispatch", "x", x),
                 .ids = outlined("dispatch", "topk_ids", ids),
                 .weights = outlined("dispatch", "topk_weights", weights),
                 .scales = outlined("dispatch", "x's scales", scales),
                 .fp8 = fp8,
                 .parts = parts,
                 .placement_map = placement_map != nullptr ? placement_map->placement_map : nullptr,
                 .int8 = int8});
          },
          "x"_a, "scales"_a.none(), "ids"_a, "weights"_a, "fp8"_a, "parts"_a,
          "placement_map"_a.none(), "int8"_a)
      .def(
          "follow",
          [](const Router& self, bool sums, const std::shared_ptr<ep::GatherPlan>& gather_plan,
             const std::vector<Outline>& planes, bool weighted, const std::optional<Outline>& extra,
             bool any_rows) {
            const char* operation = sums ? "combine" : "dispatch";
            ep::Followup request{
                gather_plan, {}, weighted, outlined(operation, "out", extra), any_rows};
            for (const Outline& plane : planes) {
              request.planes.push_back(outlined(operation, sums ? "expert_out" : "x", plane));
            }
            return self.follow(sums ? ep::Call::combine : ep::Call::scatter, request);
          },
          "sums"_a, "gather_plan"_a, "planes"_a, "weighted"_a, "extra"_a.none(), "any_rows"_a)
      .def("route",
           [](const Router& self, PendingCall& pending, nb::handle ids, nb::handle weights) {
             const TensorView first = view_of("dispatch", "topk_ids", ids);
             const TensorView second = view_of("dispatch", "topk_weights", weights);
             without_gil([&] { self.route(pending, first, second); });
           })
      .def("join", [](Router& self) { self.tracer().join(); })
      .def("leave", [](Router& self, const std::string& cause) { self.tracer().leave(cause); })
      .def("started", [](Router& self, PendingCall& call) { self.tracer().started(call, {}); })
      .def("check_ids", &Router::check_ids)
      .def("agree", &Router::agree, kNoGil)
      .def("move_rows",
           [](Router& self, const PeerTensors& sends, const PeerTensors& receives) {
             const auto out = host_parts(sends);
             const auto in = host_parts(receives);
             without_gil([&] { self.move_rows(out, in); });
           })
      .def("close", &Router::close, kNoGil);
}

}  // namespace

void bind_router(nb::module_& module) {
  using ep::PendingCall, ep::Router;
  bind_gather_plan(module);
  module.attr("MOST_OPEN") = fabric::kMostOpen;
  nb::class_<PendingCall>(module, "PendingCall")
      .def_prop_ro("name", [](const PendingCall& self) { return self.name; })
      .def(
          "arrived",
          [](PendingCall& self, const ep::GatherPlan& gather_plan, double seconds,
             std::int64_t bytes) { self.arrived(gather_plan, Seconds(seconds), bytes); },
          "gather_plan"_a, "network_seconds"_a, "network_bytes"_a)
      .def("finish", [](PendingCall& self) { self.tracer->finish(self, {}); })
      .def("finished", [](PendingCall& self) { self.tracer->finished(self, {}); })
      .def_ro("gather_plan", &PendingCall::gather_plan);
  nb::class_<Recycler>(module, "Recycler")
      .def("__init__",
           [](Recycler* self, nb::handle like) { new (self) Recycler{torch_allocator(like)}; })
      .def(
          "empty",
          [](Recycler& self, const Outline& outline) {
            const DType dtype = view_of("dispatch", "a result", outline.first).dtype;
            return object_of(self.allocate(outline.second, dtype));
          },
          nb::sig("def empty(self, outline: tuple[object, Sequence[int]], /) -> torch.Tensor"));

  using Lists = std::vector<std::vector<std::int64_t>>;
  using Choices = std::vector<std::tuple<std::int64_t, bool, bool>>;
  nb::class_<Router> router(module, "Router");
  bind_calls(router);
  router
      .def("__init__",
           [](Router* self, ExpertGroupOptions options, const ep::Tuning& tuning, nb::handle blank,
              nb::handle ranks, const std::string& device, bool through_host,
              std::int64_t tile_terms) {
             options.dtype = view_of("ExpertGroup", "like", blank).dtype;
             const auto collective = collective_of(ranks);
             const nb::gil_scoped_release released;
             new (self) Router(options, collective, tuning, {device, through_host, tile_terms});
           })
      .def("map_placement",
           [](const Router& self, const Lists& lists) {
             return PlacementMap{self.map_placement(lists)};
           })
      .def("parts", &Router::parts)
      .def("choose",
           [](Router& self, const Choices& rows) {
             std::vector<ep::Choice> choices;
             for (const auto& [tokens, relay, pack] : rows)
               choices.push_back({tokens, relay, pack});
             self.choose(std::move(choices));
           })
      .def("hosts", [](const Router& self) { return self.hosts().members(); })
      .def("expert_counts",
           [](Router& self, bool reset) { return self.agreement().expert_counts(reset); })
      .def("replies", [](Router& self) {
        ExpertGroupStats stats;
        self.agreement().add_stats(stats);
        return std::pair(stats.replies_sent, stats.replies_received);
      });
}

}  // namespace tokenferry::python
