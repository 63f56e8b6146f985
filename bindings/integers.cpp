#include "integers.hpp"

#include <algorithm>
#include <utility>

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

std::vector<std::int32_t> from_list(const char* operation, const char* name, const nb::list& list) {
  std::vector<std::int32_t> values(list.size());
  // An item's __index__ could shorten the list.
  for (std::size_t i = 0; i < values.size() && i < list.size(); ++i) {
    const nb::object item = nb::borrow(PyList_GET_ITEM(list.ptr(), i));
    const long value = PyLong_AsLong(item.ptr());
    if ((value == -1 && PyErr_Occurred() != nullptr) || !std::in_range<std::int32_t>(value)) {
      PyErr_Clear();
      const auto shown = nb::isinstance<nb::int_>(item) ? nb::repr(item) : nb::inst_name(item);
      refuse_item(operation, name, shown.c_str(), i);
    }
    values[i] = static_cast<std::int32_t>(value);
  }
  return values;
}

std::vector<std::int32_t> narrowed(const char* operation, const char* name,
                                   std::span<const std::int64_t> wide) {
  std::vector<std::int32_t> values(wide.size());
  std::uint64_t outside = 0;  // A loop without an exit vectorises.
  for (std::size_t i = 0; i < wide.size(); ++i) {
    values[i] = static_cast<std::int32_t>(wide[i]);
    outside |= (static_cast<std::uint64_t>(wide[i]) + 0x80000000U) >> 32U;
  }
  if (outside != 0) {
    const auto bad = std::ranges::mismatch(wide, values).in1;
    refuse_item(operation, name, *bad, bad - wide.begin());
  }
  return values;
}

}  // namespace

Integers::Integers(const char* operation, const char* name, nb::handle source) {
  if (nb::isinstance<nb::list>(source)) {
    values_ = converted_ = from_list(operation, name, nb::borrow<nb::list>(source));
  } else if (nb::try_cast(source, borrowed_, false)) {
    values_ = {borrowed_.data(), borrowed_.size()};
  } else {
    const auto wide = nb::cast<Array<std::int64_t>>(source, false);
    values_ = converted_ = narrowed(operation, name, {wide.data(), wide.size()});
  }
}

}  // namespace tokenferry::python
