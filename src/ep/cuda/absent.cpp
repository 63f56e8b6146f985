#include "ep/kernels.hpp"
#include "tokenferry/errors.hpp"

namespace tokenferry::ep {

std::unique_ptr<Kernels> cuda_kernels(int /*index*/) {
  throw InvalidArgument("ExpertGroup: this build has no CUDA kernels");
}

}  // namespace tokenferry::ep
