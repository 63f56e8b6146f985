#pragma once

#include <cstdint>

// The part of the DLPack 1.3 binary interface that these bindings use. Declaring it here spares a
// build from installing PyTorch for one header.
namespace tokenferry::python::dlpack {

inline constexpr std::int32_t kCpu = 1;
inline constexpr std::int32_t kCuda = 2;
inline constexpr std::int32_t kCudaHost = 3;

struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

struct Tensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_index;
  std::int32_t dims;
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes;
  std::int64_t* shape;
  std::int64_t* strides;
  std::uint64_t byte_offset;
};

struct ManagedTensor {
  Version version;
  void* context;
  void (*release)(ManagedTensor*);
  std::uint64_t flags;
  Tensor tensor;
};

/// Each function returns 0, or else leaves a Python exception set.
struct ExchangeApi {
  Version version;
  const void* older;
  const void* allocate;
  const void* owning_view;
  int (*adopt)(ManagedTensor* tensor, void** object);
  int (*view)(void* object, Tensor* tensor);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_index, void** stream);
};

}  // namespace tokenferry::python::dlpack
