#include "collective.hpp"

#include <nanobind/stl/vector.h>

#include <algorithm>

#include "core/check.hpp"
#include "torch.hpp"

namespace tokenferry::python {
namespace {

/// A Python exception can be raised only once, and the engine keeps its failures.
[[noreturn]] void throw_native(const nb::python_error& error) {
  const std::string message = nb::str(error.value()).c_str();
  if (error.matches(nb::module_::import_("tokenferry.errors").attr("PeerLost")))
    throw PeerLost(message, nb::cast<std::vector<int>>(error.value().attr("ranks")));
  if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();  // So that it is not lost.
  throw Error(concat("torch.distributed: ", nb::inst_name(error.value()).c_str(), ": ", message));
}

class RanksCollective final : public Collective {
 public:
  explicit RanksCollective(nb::handle ranks)
      : ranks_(share(ranks)),
        rank_(nb::cast<int>(ranks.attr("rank"))),
        size_(nb::cast<int>(ranks.attr("size"))) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void all_gather(std::span<const std::byte> mine, std::span<std::byte> all) override {
    call([&](nb::handle ranks) {
      const auto joined =
          nb::cast<nb::bytes>(ranks.attr("gather")(nb::bytes(mine.data(), mine.size())));
      if (joined.size() != all.size()) {
        throw Error(
            concat("ExpertGroup: the ranks sent ", joined.size(), " bytes, not ", all.size()));
      }
      std::copy_n(static_cast<const std::byte*>(joined.data()), all.size(), all.begin());
    });
  }

  DeviceKind connect() override {
    call([&](nb::handle ranks) {
      const nb::object gpu = ranks.attr("connect")();
      device_ = gpu.is_none() ? Device{} : Device{DeviceKind::cuda, nb::cast<int>(gpu)};
    });
    return device_.kind;
  }

  void start_all_to_all(std::span<const Part> sends, std::span<const Part> receives,
                        Stream stream) override {
    call([&](nb::handle ranks) {
      ranks.attr("link").attr("start")(tensors_of(sends), tensors_of(receives),
                                       reinterpret_cast<std::uintptr_t>(stream.handle));
    });
  }

  void finish_all_to_all() override {
    call([](nb::handle ranks) { ranks.attr("link").attr("finish")(); });
  }

  void cancel() noexcept override { tell("cancel"); }
  void disconnect() noexcept override { tell("disconnect"); }

 private:
  void tell(const char* method) noexcept {
    const nb::gil_scoped_acquire gil;
    const nb::error_scope pending;
    PyObject* result = PyObject_CallMethod(ranks_.get(), method, nullptr);
    const bool interrupted =
        result == nullptr && PyErr_ExceptionMatches(PyExc_KeyboardInterrupt) != 0;
    if (interrupted) {
      PyErr_Clear();
      result = PyObject_CallMethod(ranks_.get(), method, nullptr);
    }
    if (result == nullptr) PyErr_WriteUnraisable(ranks_.get());
    Py_XDECREF(result);
    if (interrupted) PyErr_SetInterrupt();
  }

  template <class Call>
  void call(const Call& body) {
    const nb::gil_scoped_acquire gil;
    try {
      body(nb::handle(ranks_.get()));
    } catch (const nb::python_error& error) {
      throw_native(error);
    }
  }

  [[nodiscard]] nb::list tensors_of(std::span<const Part> parts) const {
    nb::list tensors;
    for (const auto& [rank, bytes] : parts) {
      const auto view = TensorView::contiguous(bytes.data(), kUInt8, {std::ssize(bytes)}, device_);
      tensors.append(nb::make_tuple(rank, tensor_over(view)));
    }
    return tensors;
  }

  std::shared_ptr<PyObject> ranks_;
  int rank_;
  int size_;
  Device device_;
};

}  // namespace

std::shared_ptr<Collective> collective_of(nb::handle ranks) {
  return std::make_shared<RanksCollective>(ranks);
}

}  // namespace tokenferry::python
