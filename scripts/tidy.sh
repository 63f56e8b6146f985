#!/usr/bin/env bash
# Runs clang-tidy on every .cpp file, with the flags that `make build` recorded. For a file that this
# build leaves out, clang-tidy borrows the flags of a neighbour.
set -euo pipefail
cd "$(dirname "$0")/.."

# Compiler warnings are GCC's to judge, and clang may not know an option that nanobind gives it.
mkdir -p build/tidy
sed -E 's/ -(mtls-dialect=gnu2|Werror\b[^ ]*)//g' build/python/compile_commands.json \
  >build/tidy/compile_commands.json

skip=(-false)
grep -q kernels.cu build/tidy/compile_commands.json ||
  skip=(-path 'src/device/cuda/backend.cpp' -o -path 'src/device/cuda/context.cpp')
find tests bindings examples src -name '*.cpp' -not \( "${skip[@]}" \) -print0 |
  xargs -0 -n 1 -P "$(nproc)" clang-tidy -p build/tidy --quiet \
    --extra-arg-before={-Xclang,-analyzer-config,-Xclang,mode=shallow}
