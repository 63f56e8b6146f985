# Each target sets up what it needs, in .venv and build/.
PYTHON ?= python3
VENV := $(CURDIR)/.venv
SYSTEM_PATH := $(PATH)
export PATH := $(VENV)/bin:$(PATH)
# Makes every command go through a shell, which searches the new PATH. make itself may not.
SHELL := /bin/bash
.SHELLFLAGS := -eu -c

DEMO_MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
CPP = $(shell find bindings examples include src tests -name '*.[ch]pp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: test cuda-check demo demo-env build servers wheel vllm-env test-vllm test-slow lint format \
  sanitize fuzz kv-sample bench gpu-check gpu-sanitize clean

test: build servers
	ctest --test-dir build/python --verbose --no-tests=error --tests-regex host
	test ! -d build/python/tests/cpp/CMakeFiles/cuda_under_test.dir || scripts/cuda-check.py build/python
	pytest

# Runs the compiled CUDA code without a GPU, and prints its counts. Needs nvcc 13.
cuda-check: build
	scripts/cuda-check.py build/python

# A checkout that is set up for the tests keeps its build.
demo: $(if $(wildcard $(VENV)/.installed),build,demo-env)
	tokenferry run --model $(DEMO_MODEL) --ranks 2 --context examples/harbour.txt \
	  --prompt "Which ferry may carry horses, and when does it leave?"

demo-env:
	@scripts/demo-env.sh $(PYTHON) $(VENV)

# An editable install, with the C++ tests built beside it.
build: $(VENV)/.installed
	pip install --quiet --no-build-isolation --no-deps --editable . -Cbuild-dir=build/python \
	  -Ccmake.define.TOKENFERRY_TESTS=ON -Ccmake.define.TOKENFERRY_WERROR=$(if $(CI),ON,OFF)

$(VENV)/.installed: requirements-dev.txt
	scripts/system-packages.sh $(PYTHON) tests
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	pip install --quiet --requirement requirements-dev.txt
	touch $@

servers: $(VENV)/.installed
	scripts/test-servers.sh $(VENV)/bin

# One wheel for every supported Python, in dist/. It holds OpenSSL and the CUDA images.
wheel:
	scripts/system-packages.sh $(PYTHON) build
	rm -rf build/wheel/raw
	$(PYTHON) -m venv build/wheel/env
	build/wheel/env/bin/pip install --quiet auditwheel patchelf
	TOKENFERRY_CUDA=$${TOKENFERRY_CUDA:-ON} build/wheel/env/bin/pip wheel --no-deps \
	  --wheel-dir build/wheel/raw -Cwheel.py-api=cp311 .
	PATH=$(CURDIR)/build/wheel/env/bin:$$PATH auditwheel repair --wheel-dir dist build/wheel/raw/*.whl

vllm-env: build
	scripts/vllm-env.sh $(VENV)/bin/python

# A real `vllm serve` with a dense and a hybrid model.
test-vllm: vllm-env
	pytest -m slow tests/python/integrations/vllm/test_vllm_serve_short.py

test-slow: vllm-env servers
	pytest -m slow

lint: build
	clang-format --dry-run --Werror $(CPP)
	ruff format --check
	ruff check
	cp build/python/bindings/_native.pyi python/tokenferry/
	mypy
	scripts/tidy.sh

format: $(VENV)/.installed
	clang-format -i $(CPP)
	ruff format

sanitize: $(VENV)/.installed
	for preset in asan tsan; do \
	  cmake -G Ninja --preset $$preset && cmake --build --preset $$preset && \
	  ctest --preset $$preset || exit; \
	done

# Real KV for the benchmarks, from a small model. gpu-check uses the file if it is there.
kv-sample: build
	tokenferry bench sample build/kv-sample.npy

FUZZ_SECONDS ?= 60
# A minute of libFuzzer on the parsers, and one on the cache server. Needs clang and its sanitizer runtime.
fuzz: build
	mkdir -p build/fuzz/corpus
	clang++ -std=c++20 -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
	  -Isrc -Iinclude -Itests/cpp -DTF_TEST_DATA='"tests/data"' tests/cpp/record/parsers_fuzz.cpp \
	  src/record/*.cpp src/record/cpu/{aead,packing,segments}.cpp src/fabric/network/{messages,cpu/coder}.cpp \
	  src/ep/{dispatch_layout,header,validation}.cpp \
	  src/core/{secret_memory,tensor,thread_pool}.cpp src/device/{backend,cpu/vectors,cuda/absent}.cpp \
	  build/python/src/CMakeFiles/*_{vector,codec}_loops.dir/*/cpu/*.o \
	  -lcrypto -o build/fuzz/parsers
	build/fuzz/parsers -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=build/fuzz/ build/fuzz/corpus tests/data
	mkdir -p build/fuzz/requests
	clang++ -std=c++20 -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
	  -Isrc -Iinclude -Itests/cpp -DTF_VERSION='"fuzz"' tests/cpp/kv/cache/server_fuzz.cpp \
	  src/kv/cache/*.cpp src/kv/cache/server/{labels,protocol,session}.cpp \
	  src/kv/cache/tiers/{fetch,stored_chunk,tiers}.cpp src/record/digest.cpp \
	  src/core/{environment,thread_pool,worker}.cpp src/device/{host_memory,cpu/vectors}.cpp \
	  build/python/src/CMakeFiles/*_vector_loops.dir/device/cpu/vector_loops.cpp.o \
	  -lcrypto -o build/fuzz/server
	build/fuzz/server -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=build/fuzz/ build/fuzz/requests

# Needs Open MPI or MPICH, for the MPI baseline.
bench: kv-sample
	mpiexec -n 2 tokenferry bench ep --mpi --seconds 3
	tokenferry bench kv --device cpu --seconds 5 --sample build/kv-sample.npy
	tokenferry bench tiers --device cpu --disk build --sample build/kv-sample.npy
	tokenferry bench observe --device cpu
	scripts/bench-eviction.py
	tokenferry bench ttft --device cpu --sample build/kv-sample.npy --plot build/ttft.png

gpu-check:
	PATH='$(SYSTEM_PATH)' scripts/gpu-check.sh $(PYTHON)

gpu-sanitize:
	PATH='$(SYSTEM_PATH):/usr/local/cuda/bin' scripts/gpu-check.sh $(PYTHON) sanitize

clean:
	rm -rf build
