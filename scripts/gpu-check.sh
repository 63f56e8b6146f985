#!/usr/bin/env bash
# Builds offline with the packages that PYTHON has, then runs every GPU test and GPU benchmark.
# It installs nothing outside build/gpu, and goes on after a failure so that one run shows them all.
# With `sanitize` it runs the GPU tests of the exchange under compute-sanitizer instead.
# Usage: gpu-check.sh PYTHON [sanitize]
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1
site=$PWD/build/gpu/site

rm -rf "$site"
TOKENFERRY_CUDA=ON "$python" -m pip install --quiet --no-index --no-build-isolation --no-deps \
  --target "$site" -Cbuild-dir=build/gpu/cmake .
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

if [ "${2:-}" = sanitize ]; then
  # Without PyTorch's cache each tensor has bounds of its own, but no graph can be captured.
  # Tests with short timeouts are left out, since kernels run many times slower.
  sanitizer=(compute-sanitizer --target-processes all --report-api-errors no --error-exitcode 1)
  tests=("$python" -m pytest -m 'gpu and not slow' --need-gpu --tb=short tests/python/test_expert*.py)
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${sanitizer[@]}" "${tests[@]}" \
    -k 'not (graph or frozen or lost_rank or memory_is_flat)'
  exec "${sanitizer[@]}" "${tests[@]}" -k replays_in_a_graph
fi

failed=()
deadline=470 # With the 8 s that a step gets to stop, the whole run stays under 8 minutes.
step() {
  local limit=$(($1 < deadline - SECONDS ? $1 : deadline - SECONDS))
  shift
  if [ "$limit" -lt 5 ]; then
    failed+=("$* (no time was left)")
    return
  fi
  echo "== at ${SECONDS} s: $*"
  timeout --signal=INT --kill-after=8 "$limit" "$python" -m "$@" || failed+=("$*")
}

values=(--noise)
if [ -f build/kv-sample.npy ]; then values=(--sample build/kv-sample.npy); fi

step 60 tokenferry doctor --output build/gpu/doctor.json
step 30 tokenferry bench ep --device cuda --ranks 1 --seconds 0.5
if [ "$("$python" -c 'import torch; print(torch.cuda.device_count())')" -gt 1 ]; then
  step 45 tokenferry bench ep --device cuda --seconds 0.5
fi
step 60 tokenferry bench overlap --device cuda --seconds 0.5 --plot build/gpu/overlap.png
step 90 tokenferry bench kv --device cuda --seconds 0.5 "${values[@]}"
step 45 tokenferry bench kv --device cuda --backend torch --size 2GiB --seconds 0.3 "${values[@]}"
step 45 tokenferry bench serve --device cuda
step 20 tokenferry bench observe --device cuda --seconds 1.5 --no-metrics
# The report's tests use no GPU, and import a package that an offline host may lack.
step 270 pytest -m 'gpu and not slow' --need-gpu --timeout=90 --verbose --tb=short --durations=5 \
  --ignore-glob='*/test_report*.py' --continue-on-collection-errors
# 1M tokens run last and apart, so that running out of time loses no other figure.
ttft=(tokenferry bench ttft --device cuda "${values[@]}")
step 75 "${ttft[@]}" --tokens 32768 --tokens 131072 --plot build/gpu/ttft.png
step 240 "${ttft[@]}" --tokens 1048576 --plot build/gpu/ttft-1m.png

echo "== done in ${SECONDS} s"
for command in "${failed[@]}"; do echo "FAILED: $command"; done
[ ${#failed[@]} -eq 0 ]
