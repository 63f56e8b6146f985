#include "device_requests.hpp"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <iterator>
#include <utility>

#include "areas.hpp"
#include "torch.hpp"

namespace tokenferry::python {
namespace {

struct Handed {
  PyObject* object;
  Handed* next;
};

// A list without a lock, which a fork could leave held.
std::atomic<Handed*> dropped_handles = nullptr;

nb::object layout_tuple(const kv::torch::SlotLayout& layout) {
  nb::list parts;
  for (const auto& part : layout.parts) {
    parts.append(nb::make_tuple(nb::handle(static_cast<PyObject*>(part.pages)), part.offset,
                                part.chunk_stride));
  }
  return nb::make_tuple(layout.bytes, layout.chunks, layout.chunk_pages,
                        nb::slice(layout.first_id, layout.end_id), layout.skipped, parts);
}

nb::list memory_tensors(const kv::torch::DeviceRequest& request) {
  nb::list tensors;
  for (const auto run : request.memory)
    tensors.append(tensor_over(TensorView::contiguous(run.data(), kUInt8, {std::ssize(run)})));
  return tensors;
}

}  // namespace

kv::torch::Handle hand_over(nb::handle object) {
  free_dropped();
  if (object.is_none()) return nullptr;
  auto* handed = new Handed{object.inc_ref().ptr(), nullptr};
  return {handed, [](Handed* gone) {
            while (!dropped_handles.compare_exchange_weak(gone->next, gone)) {
            }
          }};
}

nb::object take_back(const kv::torch::Handle& handle) {
  return handle ? nb::borrow(static_cast<Handed*>(handle.get())->object) : nb::none();
}

void free_dropped() {
  for (Handed* handed = dropped_handles.exchange(nullptr); handed != nullptr;) {
    Py_DECREF(handed->object);
    delete std::exchange(handed, handed->next);
  }
}

void bind_device_requests(nb::module_& module) {
  using kv::torch::DeviceQueue;
  using kv::torch::DeviceRequest;
  using kv::torch::Workers;

  nb::enum_<DeviceRequest::Kind>(module, "DeviceRequestKind")
      .value("pin", DeviceRequest::Kind::pin)
      .value("unpin", DeviceRequest::Kind::unpin)
      .value("stage", DeviceRequest::Kind::stage)
      .value("begin", DeviceRequest::Kind::begin)
      .value("load", DeviceRequest::Kind::load)
      .value("save", DeviceRequest::Kind::save)
      .value("reach", DeviceRequest::Kind::reach)
      .value("finish", DeviceRequest::Kind::finish);

  nb::class_<DeviceRequest>(module, "DeviceRequest")
      .def_ro("kind", &DeviceRequest::kind)
      .def_ro("slot", &DeviceRequest::slot)
      .def(
          "layout", [](const DeviceRequest& self) { return layout_tuple(self.layout); },
          nb::sig("def layout(self) -> tuple[int, int, int, slice, int, list[typing.Any]]"))
      .def("memory", memory_tensors, nb::sig("def memory(self) -> list[typing.Any]"))
      .def("ids",
           [](const DeviceRequest& self) {
             return nb::bytes(self.ids.data(), self.ids.size() * sizeof(std::int32_t));
           })
      .def("ready", [](const DeviceRequest& self) { return take_back(self.ready); })
      .def(
          "answer",
          [](DeviceRequest& self, nb::handle handle, std::uintptr_t number) {
            const auto handed = hand_over(handle);
            self.complete([&] {
              self.handle = handed;
              self.number = number;
            });
          },
          "handle"_a.none(), "number"_a)
      .def("fail", &DeviceRequest::fail, "cause"_a);

  nb::class_<DeviceQueue>(module, "DeviceQueue")
      .def_static("slots", [] { return kv::torch::kSlots; })
      .def("next", &DeviceQueue::next, kNoGil, nb::sig("def next(self) -> DeviceRequest | None"))
      .def("close", &DeviceQueue::close, kNoGil);

  nb::class_<Workers>(module, "DeviceWorkers")
      .def(
          "__init__",
          [](Workers* self, const std::string& device, int numa_node, std::size_t count) {
            // Made here, since the last owner of an object of Python's would need the GIL.
            new (self) Workers{device, numa_node, std::vector<std::shared_ptr<DeviceQueue>>(count)};
            for (auto& queue : self->queues) queue = std::make_shared<DeviceQueue>();
          },
          "device"_a, "numa_node"_a, "count"_a)
      .def_ro("queues", &Workers::queues);
}

}  // namespace tokenferry::python
