#pragma once

#include <memory>

#include "device/backend.hpp"
#include "ep/kernel_arguments.hpp"
#include "ep/static_layout.hpp"

namespace tokenferry::ep {

/// The device's part of an exchange. Any thread may call it; each call queues work on the stream.
class Kernels {
 public:
  virtual ~Kernels() = default;

  /// Whether the kernels wait for the signals of peers. If not, the caller must do so first.
  [[nodiscard]] virtual bool waits_for_peers() const { return false; }

  /// The int32 values that `RouteArgs::scratch` must hold.
  [[nodiscard]] virtual std::int64_t route_scratch(const Shape& shape,
                                                   std::int64_t tokens) const = 0;

  /// Copies a few words from any host memory, which is read before the call returns.
  virtual void upload(const device::Copy& words, Stream stream) = 0;
  virtual void route(const RouteArgs& args, Stream stream) = 0;
  virtual void send(const SendArgs& args, Stream stream) = 0;
  virtual void lay_out(const LayoutArgs& args, Stream stream) = 0;
  virtual void receive(const ReceiveArgs& args, Stream stream) = 0;
  virtual void sum(const SumArgs& args, Stream stream) = 0;
};

std::unique_ptr<Kernels> cpu_kernels(int threads);
std::unique_ptr<Kernels> cuda_kernels(int index);

inline std::unique_ptr<Kernels> open_kernels(Device device, int threads) {
  return device.kind == DeviceKind::cpu ? cpu_kernels(threads) : cuda_kernels(device.index);
}

}  // namespace tokenferry::ep
