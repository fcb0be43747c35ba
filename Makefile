# `make test` sets up all it needs in .venv, and `make demo` in build/demo.
# .ci/run runs the other checks too.

PYTHON ?= python3
# onnxruntime-gpu where there is a GPU and nvcc; the tests then run on CUDA as well.
RUNTIME ?= $(if $(and $(shell command -v nvcc),$(shell nvidia-smi -L 2>/dev/null)),gpu,cpu)
# A development build needs only the GPU at hand, or else the oldest and one with vector atomics.
ARCHITECTURES := $(or $(ORTWELD_CUDA_ARCHITECTURES),$(if $(filter gpu,$(RUNTIME)),native,75-real 90-real))
export PATH := $(CURDIR)/.venv/bin:$(PATH)

NATIVE := $(shell find csrc tests/native -name '*.cc' -o -name '*.c' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
BUILD_INPUTS := pyproject.toml CMakeLists.txt cmake/cuda.cmake $(filter csrc/%,$(NATIVE))
INSTALLED := .venv/installed
DEMO := build/demo/bin/ortweld

.PHONY: demo test soak lint format sanitize sanitize-cuda fuzz abi web packages aarch64 wheel

$(INSTALLED): $(BUILD_INPUTS)
	test -d .venv || $(PYTHON) -m venv .venv
	ORTWELD_CUDA_ARCHITECTURES="$(ARCHITECTURES)" .venv/bin/pip install --quiet --editable ".[$(RUNTIME),dev]" \
	  --config-settings=cmake.define.ORTWELD_WERROR=ON --config-settings=build-dir=build/dev
	touch $@

# The demo runs on the CPU, so it waits neither for the CUDA kernels nor for the tools.
$(DEMO): $(BUILD_INPUTS)
	$(PYTHON) -m venv build/demo
	ORTWELD_CUDA=OFF build/demo/bin/pip install --quiet --editable ".[cpu]"

demo: $(DEMO)
	$(DEMO) rewrite models/gcn_dynamo.onnx -o build/gcn.welded.onnx
	$(DEMO) verify models/gcn_dynamo.onnx build/gcn.welded.onnx
	$(DEMO) bench models/gcn_dynamo.onnx build/gcn.welded.onnx --dim N=20000 --dim E=200000

# The first two runs cover the instruction sets that this processor would otherwise pass over.
VECTOR_TESTS := pytest -q -n auto -m kernel -k "not cuda and (opcodes or fusion or formulas or narrow or message or products)"
test: lint
	ORTWELD_CPU_ISA=portable $(VECTOR_TESTS)
	ORTWELD_CPU_ISA=avx2 $(VECTOR_TESTS)
	pytest -q -n auto

# Random graphs against stock. `make test` runs the first 500.
SEEDS ?= 20000
soak: $(INSTALLED)
	cd tests && python -m random_graphs --count $(SEEDS) --provider $(if $(filter gpu,$(RUNTIME)),cuda,cpu)

lint: $(INSTALLED)
	ruff check .
	ruff format --check .
	@clang-format --dry-run --Werror $(NATIVE)
	mypy

format: $(INSTALLED)
	ruff format .
	@clang-format -i $(NATIVE)

# The kernels' tests again, with ASan and UBSan. Python itself leaks by design.
sanitize: $(INSTALLED)
	cmake -S . -B build/sanitize -G Ninja --log-level=WARNING \
	  -DORTWELD_SANITIZE=ON -DORTWELD_CUDA=OFF
	cmake --build build/sanitize -- --quiet
	ORTWELD_LIBRARY=$(CURDIR)/build/sanitize/libortweld.so ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  pytest -q -n auto -m kernel -k "not cuda and not support_table and not 2_to_the_31 and not ulp"

# Needs a GPU, so CI leaves it out.
SANITIZER_WORKERS ?= 4
sanitize-cuda: $(INSTALLED)
	tests/check_cuda_sanitizer.sh $(SANITIZER_WORKERS)

# Needs clang with libFuzzer. The arithmetic joins conditions with & and |, so that it vectorizes.
FUZZ_SECONDS ?= 20
fuzz:
	mkdir -p build/fuzz/corpus
	clang++ -std=c++20 -O1 -Werror -Wno-bitwise-conditional-parentheses -Icsrc \
	  -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
	  tests/native/fuzz_programs.cc csrc/core/*.cc csrc/render/*.cc -o build/fuzz/programs
	build/fuzz/programs -max_total_time=$(FUZZ_SECONDS) -verbosity=0 -print_funcs=0 -print_final_stats=1 \
	  -artifact_prefix=build/fuzz/ build/fuzz/corpus tests/native/seeds

# Needs micromamba, for ONNX Runtime's own header. The C library is the wheel's, which is newer.
ORT := $(CURDIR)/build/onnxruntime
ORT_FLAGS := -Wall -Werror -I$(ORT)/include/onnxruntime/core/session
abi: $(INSTALLED)
	test -d $(ORT) || micromamba create --yes --quiet --no-deps -c conda-forge -p $(ORT) 'onnxruntime-cpp=*=*cpu'
	$(CXX) -std=c++20 $(ORT_FLAGS) -Icsrc -fsyntax-only tests/native/abi_check.cc
	ln -sf $(CURDIR)/.venv/lib/python*/site-packages/onnxruntime/capi/libonnxruntime.so.1.* build/libonnxruntime.so.1
	$(CC) $(ORT_FLAGS) tests/native/c_api.c build/libonnxruntime.so.1 -Wl,-rpath,$(CURDIR)/build -o build/c_api
	build/c_api tests/frozen/aggregate_sum.onnx "$$(python -c 'import ortweld; print(ortweld.library_path())')"

# Needs Node.
build/web/node_modules:
	npm install --silent --ignore-scripts --prefix build/web onnxruntime-web

web: $(INSTALLED) build/web/node_modules
	pytest -q tests/check_web.py

# These three need micromamba too, for compilers, other Pythons and QEMU.
packages: $(INSTALLED)
	ORTWELD_CUDA_ARCHITECTURES="$(ARCHITECTURES)" tests/check_packages.sh

aarch64: $(INSTALLED)
	tests/check_aarch64.sh

wheel:
	release/build.sh x86_64 dist
	release/build.sh aarch64 dist
