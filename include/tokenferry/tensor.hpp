#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace tokenferry {

/// An element type. The codes are DLPack's, so every type of a framework has a value here.
struct DType {
  std::uint8_t code = 0;
  std::uint8_t bits = 0;

  [[nodiscard]] constexpr std::int64_t bytes() const { return bits / 8; }
  friend constexpr bool operator==(DType, DType) = default;
};

inline constexpr DType kInt8{0, 8};
inline constexpr DType kInt32{0, 32};
inline constexpr DType kInt64{0, 64};
inline constexpr DType kUInt8{1, 8};
inline constexpr DType kFloat16{2, 16};
inline constexpr DType kFloat32{2, 32};
inline constexpr DType kFloat64{2, 64};
inline constexpr DType kBFloat16{4, 16};
inline constexpr DType kFloat8E4M3{10, 8};

enum class DeviceKind : std::uint8_t { cpu, cuda };

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  friend constexpr bool operator==(Device, Device) = default;
};

/// A `cudaStream_t`. The default value is CUDA's default stream; the CPU ignores it.
struct Stream {
  void* handle = nullptr;

  friend constexpr bool operator==(Stream, Stream) = default;
};

/// Memory that someone else owns. Strides count elements.
struct TensorView {
  static constexpr int kMaxDims = 8;

  void* data = nullptr;
  DType dtype;
  Device device;
  int dims = 0;
  std::array<std::int64_t, kMaxDims> shape{};
  std::array<std::int64_t, kMaxDims> strides{};

  /// A row-major view.
  static TensorView contiguous(void* data, DType dtype, const std::vector<std::int64_t>& shape,
                               Device device = {});

  [[nodiscard]] std::int64_t elements() const;
};

/// A view that keeps its memory alive.
struct Tensor : TensorView {
  std::shared_ptr<void> owner;
};

/// Makes an uninitialised row-major tensor.
using Allocator = std::function<Tensor(const std::vector<std::int64_t>& shape, DType dtype)>;

std::string to_string(DType dtype);
std::string to_string(Device device);

}  // namespace tokenferry
