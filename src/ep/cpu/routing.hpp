#pragma once

#include "ep/kernel_arguments.hpp"
#include "ep/static_layout.hpp"

namespace tokenferry::ep::cpu {

void route(const RouteArgs& args);
/// Makes the tables; the signals are the caller's.
void lay_out(const LayoutArgs& args);

}  // namespace tokenferry::ep::cpu
