#!/usr/bin/env bash
# Builds offline with the packages that PYTHON has, then runs every GPU test and GPU benchmark.
# It installs nothing outside build/gpu, and goes on after a failure so that one run shows them all.
# Usage: gpu-check.sh PYTHON
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1
site=$PWD/build/gpu/site

rm -rf "$site"
TOKENFERRY_CUDA=ON "$python" -m pip install --quiet --no-index --no-build-isolation --no-deps \
  --target "$site" -Cbuild-dir=build/gpu/cmake .
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

failed=()
step() {
  local limit=$1
  shift
  echo "== at ${SECONDS} s: $*"
  timeout --signal=INT --kill-after=8 "$limit" "$python" -m "$@" || failed+=("$*")
}

step 30 tokenferry doctor
step 30 tokenferry bench ep --device cuda --ranks 1 --seconds 0.5
if [ "$("$python" -c 'import torch; print(torch.cuda.device_count())')" -gt 1 ]; then
  step 45 tokenferry bench ep --device cuda --seconds 0.5
fi
step 75 tokenferry bench kv --device cuda --seconds 0.5
step $((SECONDS < 440 ? 470 - SECONDS : 30)) pytest -m gpu --need-gpu --timeout=90 \
  --verbose --tb=short --durations=5

echo "== done in ${SECONDS} s"
for command in "${failed[@]}"; do echo "FAILED: $command"; done
[ ${#failed[@]} -eq 0 ]
