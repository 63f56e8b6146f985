#pragma once

#include <memory>

#include "device/backend.hpp"
#include "ep/fixed_kernels.hpp"
#include "ep/kernel_arguments.hpp"

namespace tokenferry::ep {

/// The device's part of an exchange. Each call queues its work on the stream, and any thread may
/// make one.
class Kernels {
 public:
  virtual ~Kernels() = default;

  /// The int32 values that `RouteArgs::scratch` must hold.
  [[nodiscard]] virtual std::int64_t route_scratch(const Shape& shape,
                                                   std::int64_t tokens) const = 0;

  /// Copies a few words from any host memory, which is read before the call returns.
  virtual void upload(const device::Copy& words, Stream stream) = 0;
  virtual void route(const RouteArgs& args, Stream stream) = 0;
  virtual void resolve(const ResolveArgs& args, std::int64_t items, Stream stream) = 0;
  virtual void pad(const PadArgs& args, Stream stream) = 0;
  virtual void spread(const SpreadArgs& args, Stream stream) = 0;
  virtual void weigh(const WeighArgs& args, Stream stream) = 0;
  virtual void quantise(const QuantiseArgs& args, Stream stream) = 0;
  virtual void sum(const SumArgs& args, Stream stream) = 0;
  virtual void run(const Raise& block, Stream stream) = 0;
  virtual void run(const Await& block, Stream stream) = 0;
  virtual void run(const Tally& block, Stream stream) = 0;
};

std::unique_ptr<Kernels> cpu_kernels(int threads);
std::unique_ptr<Kernels> cuda_kernels(int index);

}  // namespace tokenferry::ep
