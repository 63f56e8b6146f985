#pragma once

#include <memory>

#include "ep/seating.hpp"

namespace tokenferry::python {

/// Python holds it for either back end, and cannot look into it.
struct Seating {
  std::shared_ptr<const ep::Seating> seating;
};

}  // namespace tokenferry::python
