#pragma once

#include <string>
#include <vector>

#include "ep/kernels.hpp"
#include "fabric/fabric.hpp"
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
};

}  // namespace tokenferry::ep
