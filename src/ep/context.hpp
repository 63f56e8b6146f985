#pragma once

#include <functional>
#include <string>

#include "ep/kernels.hpp"
#include "fabric/fabric.hpp"
#include "tokenferry/expert_group.hpp"

namespace tokenferry::ep {

/// Options that are not public.
struct Tuning {
  /// With fixed shapes: if not 0, each expert has so many rows of a batch, used or not.
  std::int64_t expert_rows = 0;
  std::string host_name{};  ///< As in `fabric::Terms`.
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
};

}  // namespace tokenferry::ep
