#pragma once

#include <string>

#include "tokenferry/errors.hpp"

namespace tokenferry {

/// Writes fresh keys to a new file that only its owner can read. It overwrites nothing.
void generate_key_file(const std::string& path);

}  // namespace tokenferry
