# `make quick` and `make test` set up all they need in .venv, and `make demo` in build/demo.
# .ci/run runs the other checks too. docs/internals/architecture.md describes each.

PYTHON ?= python3
# onnxruntime-gpu where there is a GPU and nvcc; the tests then run on CUDA as well.
RUNTIME ?= $(if $(and $(shell command -v nvcc),$(shell nvidia-smi -L 2>/dev/null)),gpu,cpu)
# A development build has CUDA kernels only if they can run, or if ORTWELD_CUDA=ON asks for them.
CUDA := $(or $(ORTWELD_CUDA),$(if $(filter gpu,$(RUNTIME)),ON,OFF))
# It needs only the GPU at hand, or else the oldest and one with vector atomics.
ARCHITECTURES := $(or $(ORTWELD_CUDA_ARCHITECTURES),$(if $(filter gpu,$(RUNTIME)),native,75-real 90-real))
# Files that are compiled apart rebuild sooner after an edit. Together, they build sooner at first.
UNITY ?= OFF

export PATH := $(CURDIR)/.venv/bin:$(PATH)
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER := ccache
export CMAKE_CUDA_COMPILER_LAUNCHER := ccache
export CCACHE_BASEDIR := $(CURDIR)
endif

NATIVE := $(shell find csrc tests/native -name '*.cc' -o -name '*.c' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard cmake/*) $(filter csrc/%,$(NATIVE))
DEFINITIONS := -DORTWELD_WERROR=ON -DCMAKE_UNITY_BUILD=$(UNITY)
INSTALLED := .venv/installed
DEMO := build/demo/bin/ortweld
PYTEST := pytest -q -n auto --dist worksteal

.PHONY: library demo quick test soak lint format sanitize sanitize-cuda fuzz abi serve wheel
.PHONY: changed packages aarch64 web

# pip made the first build with a Ninja and a pybind11 of its own, which are gone.
library: $(INSTALLED)
	@cmake -S . -B build/dev --log-level=WARNING -DCMAKE_MAKE_PROGRAM=$(CURDIR)/.venv/bin/ninja \
	  -Dpybind11_DIR=$$(python -m pybind11 --cmakedir) \
	  $(DEFINITIONS) -DORTWELD_CUDA=$(CUDA) -DORTWELD_CUDA_ARCHITECTURES="$(ARCHITECTURES)" >/dev/null
	cmake --build build/dev -- --quiet
	@cmake --install build/dev --prefix $(CURDIR)/.venv/lib/python*/site-packages >/dev/null

$(INSTALLED): pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	CMAKE_ARGS="$(DEFINITIONS)" ORTWELD_CUDA=$(CUDA) ORTWELD_CUDA_ARCHITECTURES="$(ARCHITECTURES)" \
	  .venv/bin/pip install --quiet --editable ".[$(RUNTIME),dev]" --config-settings=build-dir=build/dev
	touch $@

# The demo runs on the CPU, so it waits neither for the CUDA kernels nor for the tools.
$(DEMO): $(BUILD_INPUTS)
	$(PYTHON) -m venv build/demo
	ORTWELD_CUDA=OFF build/demo/bin/pip install --quiet --editable ".[cpu]"

demo: $(DEMO)
	$(DEMO) rewrite models/gcn_dynamo.onnx -o build/gcn.welded.onnx
	$(DEMO) verify models/gcn_dynamo.onnx build/gcn.welded.onnx
	$(DEMO) bench models/gcn_dynamo.onnx build/gcn.welded.onnx --dim N=20000 --dim E=200000

quick: library
	$(PYTEST) -m "not slow and not gpu"

# The first two runs cover the instruction sets that this processor would otherwise pass over.
VECTOR_TESTS := $(PYTEST) -m "kernel and not (gpu or stock or one_isa)"
test: lint library
	ORTWELD_CPU_ISA=portable $(VECTOR_TESTS)
	ORTWELD_CPU_ISA=avx2 $(VECTOR_TESTS)
	$(PYTEST)

# Random graphs against stock. `make test` runs the first 500.
SEEDS ?= 20000
soak: library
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
sanitize: library
	cmake -S . -B build/sanitize -G Ninja --log-level=WARNING \
	  -DORTWELD_SANITIZE=ON -DORTWELD_CUDA=OFF
	cmake --build build/sanitize -- --quiet
	ORTWELD_LIBRARY=$(CURDIR)/build/sanitize/libortweld.so ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  $(PYTEST) -m "kernel and not (gpu or heavy or stock)"

# Needs a GPU, so CI leaves it out.
SANITIZER_WORKERS ?= 4
sanitize-cuda: library
	tests/check_cuda_sanitizer.sh $(SANITIZER_WORKERS)

# Needs clang with libFuzzer. The arithmetic joins conditions with & and |, so that it vectorizes.
# The files are compiled as one, which takes a fraction of the time.
FUZZ_SECONDS ?= 20
FUZZED := $(foreach folder,core ir passes render runtime upgrade,$(wildcard csrc/$(folder)/*.cc))
fuzz:
	mkdir -p build/fuzz/corpus
	clang++ -std=c++20 -O1 -Werror -Wno-bitwise-conditional-parentheses -Icsrc \
	  -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
	  $(addprefix -include ,$(FUZZED)) tests/native/fuzz_programs.cc -o build/fuzz/programs
	build/fuzz/programs -max_total_time=$(FUZZ_SECONDS) -verbosity=0 -print_funcs=0 -print_final_stats=1 \
	  -artifact_prefix=build/fuzz/ build/fuzz/corpus tests/native/seeds

# Needs micromamba, for ONNX Runtime's own headers. The C library is the wheel's, which is newer.
ORT := $(CURDIR)/build/onnxruntime
ORT_FLAGS := -Wall -Werror -I$(ORT)/include/onnxruntime/core/session
abi: library
	test -d $(ORT) || micromamba create --yes --quiet --no-deps -c conda-forge -p $(ORT) 'onnxruntime-cpp=*=*cpu'
	$(CXX) -std=c++20 $(ORT_FLAGS) -Icsrc -fsyntax-only tests/native/abi_check.cc
	ln -sf $(CURDIR)/.venv/lib/python*/site-packages/onnxruntime/capi/libonnxruntime.so.1.* build/libonnxruntime.so.1
	$(CC) $(ORT_FLAGS) tests/native/c_api.c build/libonnxruntime.so.1 -Wl,-rpath,$(CURDIR)/build -o build/c_api
	build/c_api tests/frozen/aggregate_sum.onnx "$$(python -c 'import ortweld; print(ortweld.library_path())')"
	$(CXX) -std=c++20 $(ORT_FLAGS) -shared -fPIC tests/native/plugin_stand_in.cc -o build/plugin_stand_in.so
	ORTWELD_TEST_PLUGIN=build/plugin_stand_in.so pytest -q tests/check_plugin.py

# The guide's server, in an environment of its own, which has no ortweld.
build/serve/bin/mlserver:
	$(PYTHON) -m venv build/serve
	build/serve/bin/pip install --quiet mlserver onnxruntime$(if $(filter gpu,$(RUNTIME)),-gpu) "uvloop<0.22"

serve: library build/serve/bin/mlserver
	ORTWELD_TEST_SERVER=$(CURDIR)/build/serve/bin pytest -q tests/check_serving.py

# The next three checks take long, and few files bear on them. So each records the digest of those
# files when it passes, and `make changed` runs only the checks whose record is out of date.
# Make expands a recipe before it starts it, so an edit during the check leaves the record stale.
RECORD = mkdir -p .ci/passed && echo $(shell .ci/digest $@) >.ci/passed/$@

changed: packages-if-changed aarch64-if-changed web-if-changed

%-if-changed: library
	@digest=$$(.ci/digest $*) && if grep -qsx $$digest .ci/passed/$*; \
	  then echo "Skipping \`make $*\`, whose inputs are as when it last passed"; \
	  else $(MAKE) --no-print-directory $*; fi

# Needs Node.
build/web/node_modules:
	npm install --silent --ignore-scripts --prefix build/web onnxruntime-web

web: library build/web/node_modules
	pytest -q tests/check_web.py
	$(RECORD)

# These three need micromamba too, for compilers, other Pythons and QEMU.
packages: $(INSTALLED)
	ORTWELD_CUDA_ARCHITECTURES="$(ARCHITECTURES)" tests/check_packages.sh
	$(RECORD)

aarch64: $(INSTALLED)
	tests/check_aarch64.sh
	$(RECORD)

wheel:
	release/build.sh x86_64 dist
	release/build.sh aarch64 dist
