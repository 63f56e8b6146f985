#include "kv/client/mover.hpp"

#include "kv/client/cuda/loader.hpp"
#include "kv/client/cuda/saver.hpp"

namespace tokenferry::kv {
namespace {

/// A store has at most one mover of each kind, so with their tables they stay within 128 MiB. vLLM
/// leaves 512 MiB for all memory outside PyTorch.
std::int64_t default_staging_mib(const MoverOptions& options) {
  if (options.direction == Direction::save) return 24;
  if (options.from_tiers) return 12;
  // The largest ring keeps a PCIe 5 link busy for 1.7 ms, while a matrix product holds every SM.
  return options.short_loads ? 8 : 80;
}

}  // namespace

std::unique_ptr<Mover> cuda_mover(const MoverOptions& options, std::int64_t staging_bytes) {
  if (staging_bytes == 0) staging_bytes = default_staging_mib(options) << 20;
  if (options.direction == Direction::save)
    return std::make_unique<CudaSaver>(options, staging_bytes);
  return std::make_unique<CudaLoader>(options, staging_bytes);
}

}  // namespace tokenferry::kv
