#pragma once

#include <cstdint>
#include <initializer_list>
#include <type_traits>

#include "device/cuda/context.hpp"
#include "tokenferry/tensor.hpp"

namespace tokenferry::device {

struct Grid {
  std::int64_t blocks;  ///< A grid of none is not launched.
  int threads;
  int shared_bytes = 0;  ///< Dynamic shared memory, up to 48 KiB.
};

/// Launches kernels on one GPU. A kernel takes one struct of arguments.
class Launcher {
 public:
  explicit Launcher(int index);

  [[nodiscard]] int multiprocessors() const { return multiprocessors_; }

  /// Loading a kernel at its first launch may wait for all work on the device, so owners load
  /// theirs when they are made.
  template <class... Arguments>
  void load(void (*... kernels)(Arguments)) const {
    load_all({reinterpret_cast<const void*>(kernels)...});
  }

  template <class Arguments>
  void launch(void (*kernel)(Arguments), Grid grid, Stream stream,
              const std::type_identity_t<Arguments>& arguments) const {
    launch_untyped(reinterpret_cast<const void*>(kernel), grid, stream, &arguments);
  }

 private:
  void load_all(std::initializer_list<const void*> kernels) const;
  void launch_untyped(const void* kernel, Grid grid, Stream stream, const void* arguments) const;

  CUcontext context_;
  int multiprocessors_ = 0;
};

}  // namespace tokenferry::device
