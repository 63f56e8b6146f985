#!/usr/bin/env bash
# Installs tokenferry and what `tokenferry run` needs into VENV: no test tools, and CUDA code only
# for a GPU that is present. The build needs no PyTorch, so it runs while PyTorch installs.
# Usage: demo-env.sh PYTHON VENV
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1 venv=$2
pip=("$venv/bin/pip" install --no-compile)
say() { echo "[$SECONDS s] $*"; }

scripts/system-packages.sh "$python" build
if [ ! -e "$venv/.demo" ]; then
  say "Making $venv"
  [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
  "${pip[@]}" --quiet cmake ninja 'scikit-build-core>=1.1' 'nanobind>=3.1'
fi

if nvidia-smi --list-gpus >/dev/null 2>&1; then
  export CUDAARCHS=${CUDAARCHS:-native}
  say "Building tokenferry for this GPU; the log is build/demo.log"
else
  export TOKENFERRY_CUDA=${TOKENFERRY_CUDA:-OFF}
  say "Building tokenferry for the CPU; the log is build/demo.log"
fi
mkdir -p build
"${pip[@]}" --verbose --no-build-isolation --no-deps --editable . -Cbuild-dir=build/demo \
  >build/demo.log 2>&1 &
build=$!
trap 'kill "$build" 2>/dev/null || true' EXIT

if [ ! -e "$venv/.demo" ]; then
  say "Installing PyTorch and transformers meanwhile"
  "$venv/bin/python" -c 'import tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
print(*project["dependencies"], *project["optional-dependencies"]["transformers"], sep="\n")' \
    >build/demo-requirements.txt
  "${pip[@]}" --no-warn-conflicts --requirement build/demo-requirements.txt |
    sed --unbuffered --quiet -E 's/^ *(Downloading|Using cached) ([^ ]*\.whl \([0-9.]* [MG]B\))/  \2/p
      s/^Installing collected.*/  Unpacking them/p'
  touch "$venv/.demo"
fi

for ((waited = 0; ; waited++)); do
  kill -0 "$build" 2>/dev/null || break
  if ((waited % 15 == 14)); then
    say "Building: $(grep --only-matching '\[[0-9]*/[0-9]*\]' build/demo.log | tail --lines=1)"
  fi
  sleep 1
done
wait "$build" || { tail --lines=40 build/demo.log >&2; exit 1; }
say "Installed"
