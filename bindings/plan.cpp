#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "areas.hpp"
#include "core/json_limits.hpp"
#include "plan/balance.hpp"
#include "plan/cost.hpp"

namespace tokenferry::python {
namespace {

using Hosts = std::vector<int>;

void bind_topology(nb::module_& module) {
  using plan::Link;
  using plan::Offload;
  using plan::Topology;
  nb::class_<Link>(module, "Link")
      .def(nb::init<>())
      .def_rw("gb_s", &Link::gb_s)
      .def_rw("efficiency", &Link::efficiency)
      .def_rw("latency_us", &Link::latency_us)
      .def_rw("row_ns", &Link::row_ns)
      .def_rw("shared_by", &Link::shared_by)
      .def_rw("staged", &Link::staged);
  nb::class_<Offload>(module, "Offload")
      .def(nb::init<>())
      .def_rw("name", &Offload::name)
      .def_rw("launch_us", &Offload::launch_us)
      .def_rw("max_ranks", &Offload::max_ranks);
  nb::class_<Topology>(module, "Topology")
      .def(nb::init<>())
      .def_rw("name", &Topology::name)
      .def_rw("ranks_per_host", &Topology::ranks_per_host)
      .def_rw("local", &Topology::local)
      .def_rw("network", &Topology::network)
      .def_rw("host_link", &Topology::host_link)
      .def_rw("full_mesh", &Topology::full_mesh)
      .def_rw("one_fabric", &Topology::one_fabric)
      .def_rw("pipelined", &Topology::pipelined)
      .def_rw("launch_us", &Topology::launch_us)
      .def_rw("offload", &Topology::offload)
      .def("check",
           [](const Topology& self, const char* operation) { plan::check(operation, self); });
}

void bind_cost(nb::module_& module) {
  using plan::Algorithm;
  using plan::Estimate;
  using plan::Limit;
  using plan::Phase;
  using plan::Routing;
  using plan::Topology;
  using plan::Workload;
  nb::enum_<Algorithm>(module, "Algorithm")
      .value("direct", Algorithm::direct)
      .value("relay", Algorithm::relay);
  nb::enum_<Limit>(module, "Limit")
      .value("latency", Limit::latency)
      .value("local", Limit::local)
      .value("network", Limit::network)
      .value("host_link", Limit::host_link)
      .value("engine", Limit::engine);
  nb::class_<Routing>(module, "Routing")
      .def(nb::init<int, int, int, int>(), "experts"_a, "top_k"_a, "groups"_a = 1,
           "top_groups"_a = 1);
  nb::class_<Workload>(module, "Workload")
      .def(nb::init<std::int64_t, std::int64_t, Routing, int, int, bool, bool>(), "tokens"_a,
           "hidden"_a, "routing"_a, "dispatch_bytes"_a = 2, "combine_bytes"_a = 2,
           "dispatch_per_expert"_a = false, "combine_per_expert"_a = false)
      .def(nb::init<const Workload&>())
      .def_rw("tokens", &Workload::tokens);
  nb::class_<Phase>(module, "Phase")
      .def_ro("us", &Phase::us)
      .def_ro("limit", &Phase::limit)
      .def_ro("network_bytes", &Phase::network_bytes);
  nb::class_<Estimate>(module, "Estimate")
      .def_ro("dispatch", &Estimate::dispatch)
      .def_ro("combine", &Estimate::combine)
      .def_ro("offloaded", &Estimate::offloaded);

  module.def("estimate",
             [](const Topology& topology, const Hosts& hosts, const Workload& workload,
                Algorithm algorithm) { return estimate(topology, hosts, workload, algorithm); });
  module.def("choose", [](const Topology& topology, const Hosts& hosts, const Workload& workload) {
    return choose(topology, hosts, workload);
  });
  module.def("packing_pays", [](const Topology& topology, const Hosts& hosts, double codec_gb_s) {
    return packing_pays(topology, hosts, codec_gb_s);
  });
}

void bind_balance(nb::module_& module) {
  using Counts = std::vector<double>;
  nb::class_<plan::Balanced>(module, "Balanced")
      .def_ro("placement", &plan::Balanced::placement)
      .def_ro("groups_kept", &plan::Balanced::groups_kept)
      .def_ro("moves", &plan::Balanced::moves);
  module.def(
      "balance",
      [](const Counts& counts, const Hosts& hosts, int spare_slots, int top_k, int groups,
         int top_groups, const std::optional<plan::Assignment>& current,
         std::optional<int> max_moves) {
        return plan::balance(counts,
                             {hosts, spare_slots, top_k, groups, top_groups, current, max_moves});
      },
      "counts"_a, "hosts"_a, "spare_slots"_a, "top_k"_a, "groups"_a, "top_groups"_a,
      "current"_a = nb::none(), "max_moves"_a = nb::none(), kNoGil);
  module.def("rank_loads", [](const Counts& counts, const plan::Assignment& placement) {
    return plan::rank_loads(counts, placement);
  });
  module.attr("MAX_RANKS") = plan::kMaxRanks;
  module.attr("MAX_BALANCED_EXPERTS") = plan::kMaxBalancedExperts;
}

void bind_json_limits(nb::module_& module) {
  nb::class_<JsonLimits>(module, "JsonLimits")
      .def(
          "__init__",
          [](JsonLimits* self, std::int64_t depth, std::int64_t string, std::int64_t bytes,
             std::int64_t values, std::int64_t members) {
            new (self) JsonLimits({depth, string, bytes, values, members});
          },
          "record_depth"_a, "string_bytes"_a, "record_bytes"_a, "record_values"_a,
          "record_members"_a)
      .def("feed", [](JsonLimits& self,
                      const nb::bytes& text) { return self.feed({text.c_str(), text.size()}); })
      .def_prop_ro("problem", &JsonLimits::problem);
}

}  // namespace

void bind_plan(nb::module_& module) {
  bind_topology(module);
  bind_cost(module);
  bind_balance(module);
  bind_json_limits(module);
}

}  // namespace tokenferry::python
