#include "core/check.hpp"
#include "device/backend.hpp"

namespace tokenferry::device {
namespace {

constexpr const char* kAbsent = "this build has no CUDA support; reinstall with nvcc 13 on PATH";

}  // namespace

std::shared_ptr<Backend> open_cuda(int index) {
  throw InvalidArgument(concat("cannot use cuda:", index, ": ", kAbsent));
}

CudaInfo cuda_info() { return {.problem = kAbsent, .gpus = {}}; }

void push_range(const char* /*name*/) {}
void pop_range() {}

}  // namespace tokenferry::device
