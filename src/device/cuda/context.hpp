#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>

namespace tokenferry::device {

/// Throws an Error that names `call` unless it succeeded.
void check_cuda(cudaError_t status, const char* call);

/// A device's primary context, which PyTorch uses too. It lives as long as the process.
CUcontext primary_context(int index);

// The stream operations that only the driver has. They need a current context.
void write_word(cudaStream_t stream, std::uint32_t* word, std::uint32_t value);
/// Until `*word - value`, as a signed number, is not negative.
void wait_for_word(cudaStream_t stream, const std::uint32_t* word, std::uint32_t value);

/// Makes a context current for a while. Going back with `cudaSetDevice` instead would create a
/// context on GPU 0 in every thread that had none.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context) noexcept;
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool entered_;  // False once the driver has shut down; calls in the scope then fail too.
};

}  // namespace tokenferry::device
