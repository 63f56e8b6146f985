#pragma once

#include <optional>
#include <string>
#include <vector>

#include "device/cpu/block_cache.hpp"
#include "ep/kernels.hpp"
#include "fabric/fabric.hpp"
#include "fabric/network/ucx/bootstrap.hpp"
#include "tokenferry/expert_group.hpp"

namespace tokenferry::ep {

/// How a rank sends to other hosts, from so many tokens on.
struct Choice {
  std::int64_t tokens = 0;
  bool relay = false;
  bool pack = false;
};

/// Options that are not public.
struct Tuning {
  /// With fixed shapes: if not 0, each expert has so many rows of a batch, used or not.
  std::int64_t expert_rows = 0;
  std::string host_name{};        ///< As in `fabric::Terms`.
  bool borrowed = false;          ///< Whether the collective lasts only while the group is made.
  std::vector<Choice> choices{};  ///< By rising `tokens`. Ranks may differ in them.
  fabric::ucx::Use ucx = fabric::ucx::Use::never;
  std::string ucx_library{};                 ///< As for `fabric::ucx::load`.
  std::optional<std::size_t> eager_bytes{};  ///< As in `fabric::NetworkOptions`.

  [[nodiscard]] Choice choice_for(std::int64_t tokens) const {
    Choice found;
    for (const Choice& choice : choices) found = choice.tokens <= tokens ? choice : found;
    return found;
  }
};

/// What the parts of one engine share.
struct Context {
  const ExpertGroupOptions& options;
  const Tuning& tuning;
  Shape shape;  ///< Without a placement.
  fabric::Fabric& fabric;
  Kernels& kernels;

  [[nodiscard]] device::Backend& backend() const { return fabric.backend(); }
  [[nodiscard]] const plan::Hosts& hosts() const { return fabric.hosts(); }

  /// For a routing's own arrays. The caller's allocator is slower, and is needed only to reuse
  /// large blocks, to follow streams, and for fixed shapes, whose routing passes through compiled
  /// graphs.
  [[nodiscard]] Tensor allocate_routing(const std::vector<std::int64_t>& sizes, DType dtype) const {
    Tensor tensor{TensorView::contiguous(nullptr, dtype, sizes), nullptr};
    const std::int64_t bytes = tensor.elements() * dtype.bytes();
    if (options.static_shapes || backend().queues() || bytes >= device::BlockCache::kSmallest)
      return options.allocator(sizes, dtype);
    tensor.owner = backend().allocate(bytes);
    tensor.data = tensor.owner.get();
    return tensor;
  }
};

}  // namespace tokenferry::ep
