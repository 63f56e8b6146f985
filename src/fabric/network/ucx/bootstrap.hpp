#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "fabric/network/ucx/link.hpp"

namespace tokenferry::fabric::ucx {

/// When a group takes UCX in place of its collective's all-to-all.
enum class Use : std::uint8_t { never, if_present };

struct BootstrapOptions {
  const char* operation;
  Use use;              ///< TOKENFERRY_TRANSPORT overrules it.
  std::string library;  ///< As for `load`.
  bool for_gpu;         ///< Whether parts would best lie in a GPU's memory.
  Seconds timeout;
  std::function<void()> interrupt{};
  /// What cannot do without UCX, for the error. Null if the group can.
  const char* needed_by = nullptr;
};

/// Connects all ranks of `collective`, which is not kept. Returns null on all ranks unless each
/// wants UCX and has it. If one must have it, they all throw InvalidArgument instead.
std::shared_ptr<Link> bootstrap(Collective& collective, const BootstrapOptions& options);

}  // namespace tokenferry::fabric::ucx
