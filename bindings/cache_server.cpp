#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "areas.hpp"
#include "core/interrupt.hpp"
#include "kv/cache/server/connection.hpp"
#include "kv/cache/server/server.hpp"
#include "kv/cache/tiers/remote_queue.hpp"
#include "kv/client/drop.hpp"
#include "torch.hpp"

namespace tokenferry::python {

void bind_cache_server(nanobind::module_& module) {
  namespace nb = nanobind;
  using namespace nb::literals;
  using kv::protocol::Holding;
  using Report = kv::protocol::Report::Reply;
  const auto bytes_of = [](std::string Holding::* text) {
    return
        [text](const Holding& self) { return nb::bytes((self.*text).data(), (self.*text).size()); };
  };

  nb::class_<kv::Server>(module, "CacheServer")
      .def(
          "__init__",
          [](kv::Server* self, const nb::bytes& socket, unsigned mode, std::int64_t capacity,
             const std::optional<nb::bytes>& disk, std::optional<std::int64_t> disk_capacity,
             std::shared_ptr<kv::RemoteQueue> remote, std::map<std::string, std::int64_t> quotas,
             std::map<std::string, std::int64_t> reserved, int numa_node, double client_timeout) {
            kv::ServerOptions options{text_of(socket),
                                      static_cast<std::filesystem::perms>(mode),
                                      capacity,
                                      disk ? std::optional(text_of(*disk)) : std::nullopt,
                                      disk_capacity,
                                      std::move(remote),
                                      std::move(quotas),
                                      numa_node,
                                      Seconds(client_timeout)};
            options.reserved = std::move(reserved);
            const nb::gil_scoped_release released;
            new (self) kv::Server(std::move(options));
          },
          "socket"_a, "mode"_a, "capacity"_a, "disk"_a.none(), "disk_capacity"_a.none(),
          "remote"_a.none(), "quotas"_a, "reserved"_a, "numa_node"_a, "client_timeout"_a)
      .def("report", &kv::Server::report, nb::call_guard<nb::gil_scoped_release>())
      .def("close", &kv::Server::close, nb::call_guard<nb::gil_scoped_release>());

  nb::class_<Holding>(module, "CacheHolding")
      .def_prop_ro("tier", bytes_of(&Holding::tier))
      .def_prop_ro("model", bytes_of(&Holding::model))
      .def_prop_ro("tenant", bytes_of(&Holding::tenant))
      .def_ro("chunks", &Holding::chunks)
      .def_ro("stored_bytes", &Holding::stored_bytes);

  using Figures = std::map<std::string, std::int64_t>;
  nb::class_<Report>(module, "CacheReport")
      .def_ro("clients", &Report::clients)
      .def_ro("holdings", &Report::holdings)
      .def("tiers", [](const Report& self) {
        const kv::ChunkCounts& pool = self.stats.pool;
        std::map<std::string, Figures> all;
        for (const auto& [name, tier] : self.stats.tiers) {
          all[name] = {{"written_chunks", tier.written_chunks},
                       {"unwritten_chunks", tier.unwritten_chunks},
                       {"loaded_chunks", tier.loaded_chunks},
                       {"errors", tier.errors}};
          if (name == "remote") continue;  // What it holds is not known.
          all[name].insert({{"capacity_bytes", tier.capacity_bytes},
                            {"chunks", tier.chunks},
                            {"stored_bytes", tier.stored_bytes},
                            {"evicted_chunks", tier.evicted_chunks}});
        }
        all["pool"] = {{"capacity_bytes", self.capacity},   {"chunks", pool.chunks},
                       {"stored_bytes", pool.stored_bytes}, {"reserved_bytes", self.reserved_bytes},
                       {"raw_bytes", pool.raw_bytes},       {"leased_chunks", pool.leased},
                       {"evicted_chunks", pool.evicted},    {"unwritten_chunks", pool.refused}};
        return all;
      });

  module.def(
      "cache_report",
      [](const nb::bytes& socket) {
        const std::string path = text_of(socket);
        const nb::gil_scoped_release released;
        return kv::ask_for_report("cache stats", path);
      },
      "socket"_a);

  module.def(
      "cache_drop",
      [](const std::optional<nb::bytes>& socket, const std::optional<nb::bytes>& disk,
         std::shared_ptr<kv::RemoteQueue> remote, const nb::bytes& tenant,
         const std::optional<nb::bytes>& key_file, bool unattributed) {
        const auto text = [](const std::optional<nb::bytes>& bytes) {
          return bytes ? std::optional(text_of(*bytes)) : std::nullopt;
        };
        const kv::DropTarget target{text(socket), text(disk), std::move(remote)};
        const InterruptScope scope([] {
          const nb::gil_scoped_acquire gil;
          if (PyErr_CheckSignals() != 0) throw nb::python_error();
        });
        const auto all = without_gil([&, name = text_of(tenant), keys = text(key_file)] {
          return kv::drop_without_store(target, name, keys, unattributed);
        });
        const std::string shortfall = kv::shortfall_of(all, "--unattributed");
        return std::pair(kv::counts_of(all), nb::bytes(shortfall.data(), shortfall.size()));
      },
      "socket"_a.none(), "disk"_a.none(), "remote"_a.none(), "tenant"_a, "key_file"_a.none(),
      "unattributed"_a);
}

}  // namespace tokenferry::python
