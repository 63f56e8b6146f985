#include <nanobind/ndarray.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "areas.hpp"
#include "kv/cache/tiers/remote.hpp"

namespace tokenferry::python {

void bind_remote(nb::module_& module) {
  using kv::RemoteQueue;
  using Request = kv::RemoteRequest;

  nb::enum_<Request::Kind>(module, "RemoteKind")
      .value("read", Request::Kind::read)
      .value("write", Request::Kind::write)
      .value("erase", Request::Kind::erase)
      .value("list", Request::Kind::list)
      .value("measure", Request::Kind::measure);

  nb::class_<Request>(module, "RemoteRequest")
      .def_ro("kind", &Request::kind)
      .def_ro("renews", &Request::renews)
      .def("items",
           [](const Request& self) {
             std::vector<std::tuple<std::string, std::int64_t, std::int64_t>> items;
             items.reserve(self.items.size());
             for (const auto& item : self.items)
               items.emplace_back(item.name, item.offset, item.bytes);
             return items;
           })
      .def(
          "data",
          [](const Request& self) {
            const auto bytes = static_cast<std::size_t>(
                self.data ? self.items.back().offset + self.items.back().bytes : 0);
            return nb::ndarray<nb::numpy, const std::uint8_t, nb::ndim<1>>(self.data.get(),
                                                                           {bytes});
          },
          nb::rv_policy::reference_internal)
      .def(
          "finish",
          [](Request& self, const std::vector<nb::bytes>& values) {
            std::vector<kv::ByteView> views;
            views.reserve(values.size());
            for (const auto& value : values)
              views.emplace_back(static_cast<const std::byte*>(value.data()), value.size());
            const nb::gil_scoped_release released;
            self.finish(views);
          },
          "values"_a)
      .def("size", &Request::bytes)
      .def("awaited", &Request::awaited)
      .def("fail", &Request::fail, "cause"_a, kNoGil);

  module.def("remote_root", [] { return kv::kRemoteRoot; });
  module.def("remote_prefix", kv::remote_prefix, "sealed"_a);

  nb::class_<RemoteQueue>(module, "RemoteQueue")
      .def(
          "__init__",
          [](RemoteQueue* self, double timeout) {
            check_timeout("KVStore: remote", Seconds(timeout));
            new (self) RemoteQueue(Seconds(timeout));
          },
          "timeout"_a)
      .def_static("threads", [] { return RemoteQueue::kClientThreads; })
      .def_rw("down_at_start", &RemoteQueue::down_at_start)
      .def_ro("largest_value", &RemoteQueue::largest_value)
      .def(
          "timeout_for",
          [](const RemoteQueue& self, std::int64_t size) { return self.timeout_for(size).count(); },
          "size"_a)
      .def("heartbeat", &RemoteQueue::heartbeat, kNoGil)
      .def("next", &RemoteQueue::next, kNoGil, nb::sig("def next(self) -> RemoteRequest | None"))
      .def("close", &RemoteQueue::close, kNoGil);
}

}  // namespace tokenferry::python
