#include "porters.hpp"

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

nb::object piece_tuple(const kv::hosted::Piece& piece) {
  nb::list parts;
  for (const auto& part : piece.parts) {
    parts.append(nb::make_tuple(nb::handle(static_cast<PyObject*>(part.pages)), part.offset,
                                part.chunk_stride));
  }
  return nb::make_tuple(piece.bytes, piece.chunks, piece.chunk_pages, piece.first_id, parts);
}

nb::list memory_tensors(const kv::hosted::Order& order) {
  nb::list tensors;
  for (const auto run : order.memory)
    tensors.append(tensor_over(TensorView::contiguous(run.data(), kUInt8, {std::ssize(run)})));
  return tensors;
}

}  // namespace

kv::hosted::Handle hand_over(nb::handle object) {
  free_dropped();
  if (object.is_none()) return nullptr;
  auto* handed = new Handed{object.inc_ref().ptr(), nullptr};
  return {handed, [](Handed* gone) {
            while (!dropped_handles.compare_exchange_weak(gone->next, gone)) {
            }
          }};
}

nb::object take_back(const kv::hosted::Handle& handle) {
  return handle ? nb::borrow(static_cast<Handed*>(handle.get())->object) : nb::none();
}

void free_dropped() {
  for (Handed* handed = dropped_handles.exchange(nullptr); handed != nullptr;) {
    Py_DECREF(handed->object);
    delete std::exchange(handed, handed->next);
  }
}

void bind_porters(nb::module_& module) {
  using namespace nb::literals;
  using kv::hosted::Order;
  using kv::hosted::Orders;
  using kv::hosted::Porters;
  const nb::call_guard<nb::gil_scoped_release> no_gil;

  nb::enum_<Order::Kind>(module, "OrderKind")
      .value("pin", Order::Kind::pin)
      .value("unpin", Order::Kind::unpin)
      .value("stage", Order::Kind::stage)
      .value("begin", Order::Kind::begin)
      .value("load", Order::Kind::load)
      .value("save", Order::Kind::save)
      .value("reach", Order::Kind::reach)
      .value("finish", Order::Kind::finish);

  nb::class_<Order>(module, "Order")
      .def_ro("kind", &Order::kind)
      .def_ro("slot", &Order::slot)
      .def(
          "piece", [](const Order& self) { return piece_tuple(self.piece); },
          nb::sig("def piece(self) -> tuple[int, int, int, int, list[typing.Any]]"))
      .def("memory", memory_tensors, nb::sig("def memory(self) -> list[typing.Any]"))
      .def("ids",
           [](const Order& self) {
             return nb::bytes(self.ids.data(), self.ids.size() * sizeof(std::int32_t));
           })
      .def("ready", [](const Order& self) { return take_back(self.ready); });

  nb::class_<Orders>(module, "Orders")
      .def_static("slots", [] { return kv::hosted::kSlots; })
      .def(
          "next",
          [](Orders& self) {
            const Order* order = without_gil([&] { return self.next(); });
            return order == nullptr ? nb::none() : nb::cast(*order, nb::rv_policy::copy);
          },
          nb::sig("def next(self) -> Order | None"))
      .def(
          "answer",
          [](Orders& self, nb::handle handle, std::uintptr_t number) {
            self.answer({hand_over(handle), number});
          },
          "handle"_a.none(), "number"_a)
      .def(
          "fail", [](Orders& self, const std::string& cause) { self.answer({.failure = cause}); },
          "cause"_a)
      .def("close", &Orders::close, no_gil);

  nb::class_<Porters>(module, "Porters")
      .def(
          "__init__",
          [](Porters* self, const std::string& device, int numa_node, std::size_t count) {
            // Made here, since the last owner of an object of Python's would need the GIL.
            new (self) Porters{device, numa_node, std::vector<std::shared_ptr<Orders>>(count)};
            for (auto& orders : self->orders) orders = std::make_shared<Orders>();
          },
          "device"_a, "numa_node"_a, "count"_a)
      .def_ro("orders", &Porters::orders);
}

}  // namespace tokenferry::python
