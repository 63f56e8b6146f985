#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "areas.hpp"
#include "observe/audit_verify.hpp"
#include "observe/hooks.hpp"
#include "observe/observer.hpp"

namespace tokenferry::python {
namespace {

observe::AuditKeys audit_keys(const char* operation, const nb::bytes& key_file) {
  return {operation, text_of(key_file)};
}

void bind_observer(nb::module_& module) {
  using observe::Observer;
  using observe::ObserverOptions;
  nb::class_<ObserverOptions>(module, "ObserverOptions")
      .def(nb::init<>())
      .def_rw("rank", &ObserverOptions::rank)
      .def(
          "set_trace",
          [](ObserverOptions& self, const nb::bytes& path) { self.trace = text_of(path); },
          "path"_a)
      .def(
          "set_audit",
          [](ObserverOptions& self, const nb::bytes& path, const nb::bytes& key_file, bool lossless,
             std::int64_t rotate_bytes) {
            self.audit = {text_of(path), text_of(key_file), lossless, rotate_bytes};
          },
          "path"_a, "key_file"_a, "lossless"_a, "rotate_bytes"_a);
  nb::class_<observe::Alert>(module, "Alert")
      .def_ro("kind", &observe::Alert::kind)
      .def_ro("subject", &observe::Alert::subject)
      .def_ro("message", &observe::Alert::message);
  nb::class_<Observer>(module, "Observer")
      .def(nb::init<const ObserverOptions&>(), "options"_a)
      .def("next_alert", &Observer::next_alert, kNoGil)
      .def("counters",
           [](const Observer& self) {
             const auto all = self.tallies().all();
             return std::vector<std::pair<observe::Tallies::Series, double>>(all.begin(),
                                                                             all.end());
           })
      .def("stop", &Observer::stop, kNoGil);
  module.def("stands_out", [](const std::vector<double>& of) { return observe::stands_out(of); });
  module.def(
      "trace_serving",
      [](const std::string& name, double begin, double end,
         const std::map<std::string, std::int64_t>& counts) {
        const auto at = [now = observe::Clock::now()](double seconds) {
          return now + std::chrono::round<observe::Clock::duration>(Seconds(seconds));
        };
        observe::post({observe::Served{name, at(begin), at(end), counts}});
      },
      "name"_a, "begin"_a, "end"_a, "counts"_a, "Times are seconds from now.");
}

void bind_audit(nb::module_& module) {
  using observe::AuditFinding;
  using observe::AuditVerdict;
  nb::class_<AuditFinding>(module, "AuditFinding")
      .def_ro("kind", &AuditFinding::kind)
      .def_prop_ro("file", [](const AuditFinding& self) { return nb::bytes(self.file.c_str()); })
      .def_ro("line", &AuditFinding::line)
      .def_ro("message", &AuditFinding::message);
  nb::class_<AuditVerdict>(module, "AuditVerdict")
      .def_ro("files", &AuditVerdict::files)
      .def_ro("entries", &AuditVerdict::entries)
      .def_ro("last", &AuditVerdict::last)
      .def_ro("findings", &AuditVerdict::findings);
  module.def(
      "verify_audit",
      [](const nb::bytes& log, const nb::bytes& key_file) {
        const auto keys = audit_keys("audit verify", key_file);
        const std::string path = text_of(log);
        const nb::gil_scoped_release released;
        return observe::verify_audit(path, keys);
      },
      "log"_a, "key_file"_a);
  module.def(
      "audit_pseudonym",
      [](const nb::bytes& tenant, const nb::bytes& key_file) {
        return audit_keys("audit pseudonym", key_file).pseudonym(text_of(tenant));
      },
      "tenant"_a, "key_file"_a);
  module.def(
      "audit_refusal",
      [](const std::string& operation, const std::string& cause) {
        observe::post({observe::Refusal{operation, "access", std::nullopt, cause}});
      },
      "operation"_a, "cause"_a);
  module.def(
      "audit_key_event",
      [](const std::string& action, const std::vector<nb::bytes>& tenants) {
        if (tenants.empty()) observe::post({observe::KeyEvent{action}});
        for (const auto& tenant : tenants)
          observe::post({observe::KeyEvent{action, text_of(tenant)}});
      },
      "action"_a, "tenants"_a);
}

/// For the benchmark.
void bind_probes(nb::module_& module) {
  module.def(
      "spike_times",
      [](const std::vector<std::pair<double, double>>& moves) {
        observe::Detector detector;
        std::vector<double> times;
        for (const auto& [seconds, bytes] : moves) {
          const observe::Time time(std::chrono::round<observe::Clock::duration>(Seconds(seconds)));
          detector.volume("tenant", true, time, bytes);
          if (!detector.raised().empty()) times.push_back(seconds);
        }
        return times;
      },
      "moves"_a, "When one tenant's (seconds, bytes) raise an alert.");
  module.def(
      "run_hooks",
      [](std::int64_t count) {
        for (std::int64_t i = 0; i < count; ++i) {
          observe::admit("bench");
          const observe::Range range("bench", "");
          if (observe::on()) refuse("bench", "the hooks must be off");
        }
      },
      "count"_a, "Does what a call's hook does without an observer.");
}

}  // namespace

void bind_observe(nb::module_& module) {
  bind_observer(module);
  bind_audit(module);
  bind_probes(module);
}

}  // namespace tokenferry::python
