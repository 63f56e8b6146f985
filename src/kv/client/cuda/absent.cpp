#include "kv/client/mover.hpp"

namespace tokenferry::kv {

std::unique_ptr<Mover> cuda_mover(const MoverOptions& /*options*/, std::int64_t /*staging_bytes*/) {
  throw InvalidArgument("KVStore: this build has no CUDA kernels");
}

}  // namespace tokenferry::kv
