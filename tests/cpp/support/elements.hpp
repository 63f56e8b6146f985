#pragma once

#include <cstddef>
#include <cstring>

#include "core/floats.hpp"
#include "tokenferry/tensor.hpp"

// Rows of a type that is known only at run time, an element at a time.
namespace tokenferry::testing {

inline float read_element(DType dtype, const void* row, std::int64_t index) {
  const auto read = [&](auto element) {
    std::memcpy(&element, static_cast<const std::byte*>(row) + (index * dtype.bytes()),
                sizeof element);
    return widen(element);
  };
  if (dtype == kFloat32) return read(0.0F);
  return dtype == kFloat16 ? read(Float16{}) : read(BFloat16{});
}

inline void write_element(DType dtype, void* row, std::int64_t index, float value) {
  const auto write = [&](auto element) {
    std::memcpy(static_cast<std::byte*>(row) + (index * dtype.bytes()), &element, sizeof element);
  };
  if (dtype == kFloat32) {
    write(value);
  } else if (dtype == kFloat16) {
    write(narrow<Float16>(value));
  } else {
    write(narrow<BFloat16>(value));
  }
}

inline float rounded(DType dtype, float value) {
  float element = 0;
  write_element(dtype, &element, 0, value);
  return read_element(dtype, &element, 0);
}

}  // namespace tokenferry::testing
