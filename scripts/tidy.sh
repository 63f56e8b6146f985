#!/usr/bin/env bash
# Runs clang-tidy on every .cpp file, one by one, which also shows that each has its own includes.
# For a file that this build leaves out, clang-tidy borrows the flags of a neighbour.
set -euo pipefail
cd "$(dirname "$0")/.."

cmake -G Ninja -B build/tidy --log-level=WARNING -DTOKENFERRY_UNITY=OFF -DTOKENFERRY_PYTHON=ON \
  -DTOKENFERRY_TESTS=ON -DTOKENFERRY_CUDA="${TOKENFERRY_CUDA:-AUTO}" >/dev/null
# clang may not know this option, which nanobind gives it.
sed -i 's/ -mtls-dialect=gnu2//' build/tidy/compile_commands.json

skip=(-false)
grep -q kernels.cu build/tidy/compile_commands.json ||
  skip=(\( -path '*/cuda/*' -o -path '*/stand_in/*' \) -not -name absent.cpp)
find tests bindings examples src -name '*.cpp' -not \( "${skip[@]}" \) -print0 |
  xargs -0 -n 1 -P "$(nproc)" clang-tidy -p build/tidy --quiet \
    --extra-arg-before={-Xclang,-analyzer-config,-Xclang,mode=shallow}
