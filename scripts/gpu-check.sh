#!/usr/bin/env bash
# Builds offline for the GPU present, with the packages that PYTHON has, then runs the GPU tests and
# benchmarks. It installs nothing outside build/gpu, and goes on after a failure so that one run
# shows them all. With `sanitize` it runs the exchange's GPU tests under compute-sanitizer instead.
# Usage: [STEPS="NAME..."] [RESULTS=FOLDER] [DEADLINE=SECONDS] gpu-check.sh PYTHON [sanitize]
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1
site=$PWD/build/gpu/site
results=${RESULTS:-build/gpu/results}
deadline=${DEADLINE:-570}
grace=5 # Seconds between a step's SIGINT and its SIGKILL.

# The build and one set, each step with its grace, take less than the default deadline.
core=(tests-experts tests-kv tests-other doctor bench-ep bench-kv)
more=(bench-overlap bench-ep-ranks bench-kv-torch bench-serve bench-observe bench-ttft)
long=(bench-ttft-1m)

values=(--noise)
if [ -f build/kv-sample.npy ]; then values=(--sample build/kv-sample.npy); fi

# Sets `limit`, in seconds, and `module`, the arguments of `python -m`.
describe() {
  local tests=(pytest -m 'gpu and not slow' --need-gpu --timeout=90 --verbose --tb=short
    --durations=5 --continue-on-collection-errors)
  local ep=(tokenferry bench ep --device cuda --seconds 0.5)
  local kv=(tokenferry bench kv --device cuda "${values[@]}")
  local ttft=(tokenferry bench ttft --device cuda "${values[@]}")
  case $1 in
    build)
      limit=120
      module=(pip install --quiet --upgrade --no-index --no-build-isolation --no-deps
        --target "$site" -Cbuild-dir=build/gpu/cmake -Ccmake.define.TOKENFERRY_CUDA=ON
        "-Ccmake.define.CMAKE_CUDA_ARCHITECTURES=${CUDAARCHS:-native}" .) ;;
    tests-experts) limit=130 module=("${tests[@]}" tests/python/experts) ;;
    tests-kv) limit=60 module=("${tests[@]}" tests/python/kv) ;;
    tests-other) # The report's tests use no GPU, and import a package that an offline host may lack.
      limit=70
      module=("${tests[@]}" --ignore=tests/python/{experts,kv,report}) ;;
    doctor) limit=30 module=(tokenferry doctor --no-benchmark --output "$results/doctor.json") ;;
    bench-ep) limit=30 module=("${ep[@]}" --ranks 1) ;;
    bench-kv) limit=90 module=("${kv[@]}" --seconds 0.5) ;;
    bench-overlap)
      limit=60
      module=(tokenferry bench overlap --device cuda --seconds 0.5 --plot "$results/overlap.png") ;;
    bench-ep-ranks) limit=45 module=("${ep[@]}") ;;
    bench-kv-torch) limit=45 module=("${kv[@]}" --backend torch --size 2GiB --seconds 0.3) ;;
    bench-serve) limit=45 module=(tokenferry bench serve --device cuda) ;;
    bench-observe) limit=20 module=(tokenferry bench observe --device cuda --seconds 1.5 --no-metrics) ;;
    bench-ttft)
      limit=75
      module=("${ttft[@]}" --tokens 32768 --tokens 131072 --plot "$results/ttft.png") ;;
    bench-ttft-1m) limit=240 module=("${ttft[@]}" --tokens 1048576 --plot "$results/ttft-1m.png") ;;
    *)
      echo "gpu-check: STEPS takes core, more, long, all, ${core[*]} ${more[*]} ${long[*]}; got $1" >&2
      exit 2 ;;
  esac
}

steps=()
for name in ${STEPS:-core}; do
  case $name in
    core) steps+=("${core[@]}") ;;
    more) steps+=("${more[@]}") ;;
    long) steps+=("${long[@]}") ;;
    all) steps+=("${core[@]}" "${more[@]}" "${long[@]}") ;;
    *) describe "$name" && steps+=("$name") ;;
  esac
done

export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

if [ "${2:-}" = sanitize ]; then
  describe build
  "$python" -m "${module[@]}"
  # Without PyTorch's cache each tensor has bounds of its own, but no graph can be captured.
  # Tests with short timeouts are left out, since kernels run many times slower.
  sanitizer=(compute-sanitizer --target-processes all --report-api-errors no --error-exitcode 1)
  tests=("$python" -m pytest -m 'gpu and not slow' --need-gpu --tb=short tests/python/experts)
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${sanitizer[@]}" "${tests[@]}" \
    -k 'not (graph or frozen or lost_rank or memory)'
  exec "${sanitizer[@]}" "${tests[@]}" -k replays_in_a_graph
fi

mkdir -p "$results"
record() { echo "$1: $2" | tee -a "$results/summary.txt"; }

# A step has its own limit, and the time that those before it did not use.
allotted=$SECONDS
step() {
  describe "$1"
  if ((SECONDS + limit + grace > deadline)); then
    record "$1" "NOT RUN, since its $limit s would pass the deadline"
    return 1
  fi
  local start=$SECONDS status=0
  allotted=$((allotted + limit + grace < deadline ? allotted + limit + grace : deadline))
  limit=$((allotted - grace - start > limit ? allotted - grace - start : limit))
  if [ "$1" = build ]; then limit=$((deadline - grace - start)); fi # No step can do without it.
  echo "== $1, at $start s: ${module[*]}" | tee -a "$results/output.log"
  local first=$(($(stat --format=%s "$results/output.log") + 1))
  # The log is no pipe: a rank that outlived its step would keep one open.
  timeout --signal=INT --kill-after=$grace "$limit" "$python" -m "${module[@]}" \
    >>"$results/output.log" 2>&1 &
  running=$!
  tail --bytes=+$first --follow --sleep-interval=0.1 --pid=$running "$results/output.log" &
  wait $running || status=$?
  wait $!
  case $status in
    0) record "$1" "passed in $((SECONDS - start)) s" ;;
    124 | 137) record "$1" "FAILED, stopped after $((SECONDS - start)) s of $limit s" ;;
    *) record "$1" "FAILED with status $status after $((SECONDS - start)) s" ;;
  esac
  return $status
}

trap 'kill "${running:-}" 2>/dev/null; exit 130' INT TERM
step build
left=()
for name in "${steps[@]}"; do step "$name" || left+=("$name"); done

echo "== done in $SECONDS s; the results are in $results"
if [ ${#left[@]} -gt 0 ]; then
  echo "To repeat what failed or did not run: make gpu-check STEPS=\"${left[*]}\""
  exit 1
fi
