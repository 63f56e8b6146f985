#pragma once

#include <memory>

#include "ep/placement_map.hpp"

namespace tokenferry::python {

/// Python holds it for either back end, and cannot look into it.
struct PlacementMap {
  std::shared_ptr<const ep::PlacementMap> placement_map;
};

}  // namespace tokenferry::python
