#include "device/cpu/vectors.hpp"

namespace tokenferry::device {

const std::vector<Vectors>& supported_vectors() {
  static const auto sets = [] {
    std::vector<Vectors> found;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) found.push_back(avx512_vectors());
    // Every processor with AVX2 also has F16C.
    if (__builtin_cpu_supports("avx2")) found.push_back(avx2_vectors());
#endif
    found.push_back(portable_vectors());
    return found;
  }();
  return sets;
}

namespace {

/// A fork must not find a thread initialising them.
[[gnu::constructor]] void find_vectors_at_load() { supported_vectors(); }

}  // namespace

}  // namespace tokenferry::device
