#include "fabric/network/coder.hpp"
#include "tokenferry/errors.hpp"

namespace tokenferry::fabric {

std::unique_ptr<Coder> cuda_coder(int /*index*/) {
  throw InvalidArgument("ExpertGroup: this build has no CUDA kernels");
}

}  // namespace tokenferry::fabric
