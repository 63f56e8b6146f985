#include "integers.hpp"

#include <algorithm>

#include "core/check.hpp"

namespace tokenferry::python {
namespace {

namespace nb = nanobind;

template <class Value>
[[noreturn]] void refuse_item(const char* operation, const char* name, const Value& value,
                              std::size_t position) {
  refuse(operation, name, " must be whole numbers that fit int32, got ", value, " at position ",
         position);
}

bool read_item(PyObject* item, std::int32_t& value) {
  int overflow = 0;
  const long wide = PyLong_AsLongAndOverflow(item, &overflow);
  value = static_cast<std::int32_t>(wide);
  return overflow == 0 && value == wide && (wide != -1 || PyErr_Occurred() == nullptr);
}

void read_list(const char* operation, const char* name, const nb::list& list,
               std::span<std::int32_t> values) {
  for (std::size_t i = 0; i < values.size(); ++i) {
    // A plain int runs no Python code, so it needs no reference and cannot change the list.
    PyObject* next = NB_LIST_GET_ITEM(list.ptr(), i);
    if (PyLong_CheckExact(next) && read_item(next, values[i])) continue;
    if (const nb::object item = nb::borrow(next); !read_item(next, values[i])) {
      PyErr_Clear();
      const auto shown = nb::isinstance<nb::int_>(item) ? nb::repr(item) : nb::inst_name(item);
      refuse_item(operation, name, shown.c_str(), i);
    }
    // Only now, since releasing the item may have run Python code too.
    if (list.size() != values.size()) refuse(operation, name, " must not change during the call");
  }
}

void narrow(const char* operation, const char* name, std::span<const std::int64_t> wide,
            std::span<std::int32_t> values) {
  std::uint64_t all_bits = 0;  // A loop without an exit vectorises.
  for (std::size_t i = 0; i < wide.size(); ++i) {
    values[i] = static_cast<std::int32_t>(wide[i]);
    all_bits |= static_cast<std::uint64_t>(wide[i]) + 0x80000000U;
  }
  if (all_bits >> 32U == 0) return;
  const auto bad = std::ranges::mismatch(wide, values).in1;
  refuse_item(operation, name, *bad, bad - wide.begin());
}

}  // namespace

Integers::Integers(const char* operation, const char* name, nb::handle source) {
  const auto make_room = [&](std::size_t count) {
    converted_ = std::make_unique_for_overwrite<std::int32_t[]>(count);
    values_ = {converted_.get(), count};
    return std::span(converted_.get(), count);
  };
  if (nb::isinstance<nb::list>(source)) {
    const auto list = nb::borrow<nb::list>(source);
    read_list(operation, name, list, make_room(list.size()));
  } else if (nb::try_cast(source, borrowed_, false)) {
    values_ = {borrowed_.data(), borrowed_.size()};
  } else {
    const auto wide = nb::cast<Array<std::int64_t>>(source, false);
    narrow(operation, name, {wide.data(), wide.size()}, make_room(wide.size()));
  }
}

}  // namespace tokenferry::python
