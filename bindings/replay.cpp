#include "kv/cache/replay.hpp"

#include "areas.hpp"
#include "integers.hpp"

namespace tokenferry::python {

void bind_replay(nb::module_& module) {
  using kv::Replay;
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  module.attr("MAX_REPLAYED_CHUNKS") = Replay::kMostChunks;
  nb::class_<Replay>(module, "Replay")
      .def(
          "__init__",
          [](Replay* self, nb::handle ids, nb::handle lengths) {
            const Integers all("replay", "ids", ids);
            const Integers each("replay", "lengths", lengths);
            const nb::gil_scoped_release unlocked;
            new (self) Replay(all.values(), each.values());
          },
          "ids"_a, "lengths"_a)
      .def_prop_ro("chunks", &Replay::chunks)
      .def_prop_ro("distinct_chunks", &Replay::distinct_chunks)
      .def("hits", &Replay::hits, "capacity"_a, Unlocked())
      .def("lru_hits", &Replay::lru_hits, "capacity"_a, Unlocked());
}

}  // namespace tokenferry::python
