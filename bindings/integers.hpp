#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <memory>
#include <span>

namespace tokenferry::python {

/// Tokens or page ids as int32, from a list or a contiguous int32 or int64 array.
class Integers {
 public:
  Integers(const char* operation, const char* name, nanobind::handle source);

  /// Valid without the GIL, for as long as this object lives.
  [[nodiscard]] std::span<const std::int32_t> values() const { return values_; }

 private:
  template <class Number>
  using Array =
      nanobind::ndarray<const Number, nanobind::ndim<1>, nanobind::c_contig, nanobind::device::cpu>;

  Array<std::int32_t> borrowed_;
  std::unique_ptr<std::int32_t[]> converted_;
  std::span<const std::int32_t> values_;
};

}  // namespace tokenferry::python
