#pragma once

#include <string>

#include "tokenferry/tensor.hpp"

namespace tokenferry {

/// "[2, 3]", from dimension `first` on.
std::string shape_text(const TensorView& tensor, int first = 0);

}  // namespace tokenferry
