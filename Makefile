# make run            Build, and answer a prompt with a small real model
# make build          Leave .venv/bin/vdcores and build/vdcores-bench
# make test           Run every test and check; those that need a GPU are skipped without one
# make test-gpu       Run only the tests that need a GPU
# make release-check  Run the checks that are too slow for every commit
# make lint           Check formatting, clang-tidy, ruff and mypy
# make format         Format all C++ and Python
#
# Tools go into .venv and missing libraries into .deps, so nothing needs root.

PYTHON ?= python3
JOBS ?= $(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
CMAKE_FLAGS ?=
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Explain in two sentences what a GPU is.

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile
# The module is built in build/ with everything else, so pip is told to compile nothing.
PIP_EDITABLE := $(PIP) --no-build-isolation --config-settings wheel.cmake=false --editable
CPP_FILES = $(shell find $(wildcard bench cmake examples include python src tests) \
                -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')
# The C++ tests get the NVRTC that the package brings.
NVRTC_PATH = $$($(BIN)/python -c 'import os, vdcores; print(os.environ.get("VDCORES_NVRTC_PATH", ""))')
CTEST_IN = $(BIN)/ctest --output-on-failure --no-tests=error --test-dir
CTEST = VDCORES_NVRTC_PATH="$(NVRTC_PATH)" $(CTEST_IN) build
# An engine takes most of a GPU's memory, so only machines without one run files side by side.
PYTEST_WORKERS = $(if $(wildcard /dev/nvidiactl),,--numprocesses $(JOBS) --dist loadfile)
CONFIGURE_IN = $(BIN)/cmake -G Ninja -DCMAKE_UNITY_BUILD=ON -DCMAKE_MAKE_PROGRAM="$(CURDIR)/$(BIN)/ninja" -B
NINJA_IN = MAKEFLAGS= $(BIN)/ninja -j $(JOBS) -C

MAKEFLAGS += --no-print-directory
.PHONY: release-check check-slow-tests check-aarch64 module download
.PHONY: memcheck run build test run-tests test-gpu lint format clean configure product everything test-setup

# Through the environment, so that the shell never parses them.
run: export VDCORES_RUN_MODEL := $(value MODEL)
run: export VDCORES_RUN_PROMPT := $(value PROMPT)
run:
	@$(MAKE) -j2 download module
	$(BIN)/vdcores generate --model "$$VDCORES_RUN_MODEL" --chat -- "$$VDCORES_RUN_PROMPT"

# Two jobs, here, above and in test-setup: one downloads while the other compiles.
build:
	@$(MAKE) -j2 .venv/package.stamp product

# clang-tidy runs at a low priority beside the rest, in the time that they leave idle.
test:
	@$(MAKE) -j2 --keep-going everything lint run-tests

run-tests: everything .venv/test.stamp
	$(CTEST) --parallel $(JOBS)
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_WORKERS)

test-gpu: test-setup
	$(CTEST) --tests-regex '^[^.]*Gpu'
	VDCORES_ARCHITECTURE=sm_80 $(CTEST) --tests-regex '^Gpu/(Logits|Formats|Determinism)'
	@if { nvidia-smi -L && command -v compute-sanitizer; } >/dev/null 2>&1; then $(MAKE) memcheck; \
	else echo "memcheck: skipped, because it needs a GPU and a toolkit's compute-sanitizer"; fi
	$(BIN)/pytest -m gpu

memcheck:
	for suite in model lora sampling; do \
	    VDCORES_NVRTC_PATH="$(NVRTC_PATH)" \
	    compute-sanitizer --tool memcheck --error-exitcode 1 build/tests/test_$$suite --gtest_filter='Gpu*' || exit; \
	done

release-check: check-aarch64 check-slow-tests

# Without the emulated GPU, which is slow inside an emulated CPU.
check-aarch64: .venv/build.stamp
	@command -v aarch64-linux-gnu-g++ && command -v qemu-aarch64 || \
	    { echo "Install g++-aarch64-linux-gnu, qemu-user and googletest." >&2; exit 2; }
	$(CONFIGURE_IN) build/aarch64 --toolchain cmake/aarch64.cmake
	$(NINJA_IN) build/aarch64
	$(CTEST_IN) build/aarch64 --parallel $(JOBS) --exclude-regex '^(Emulator|Gpu)/'

# Ray asks the clouds' metadata addresses where it is running, so it gets a network of loopback alone.
check-slow-tests: test-setup
	$(PIP) --group release
	$(PIP) --no-deps --group references
	$(BIN)/pytest -m release -k 'not replicas'
	unshare --map-root-user --net sh -c \
	    'ip link set lo up && HF_HUB_OFFLINE=1 $(BIN)/pytest -m release -k replicas'

lint: .venv/test.stamp configure
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	nice -n 19 $(BIN)/python scripts/run_clang_tidy.py build --jobs $(JOBS)

format: .venv/lint.stamp
	@$(BIN)/clang-format -i $(CPP_FILES)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

clean:
	rm -rf build .deps .venv python/vdcores/_core.*so

test-setup:
	@$(MAKE) -j2 .venv/test.stamp everything

configure: .venv/build.stamp
	$(CONFIGURE_IN) build -DVDCORES_PYTHON=ON -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" $(CMAKE_FLAGS)

# Only a head start: `vdcores` fetches whatever is missing, and says what went wrong.
download: .venv/package.stamp
ifeq ($(origin MODEL),file)
	@$(BIN)/hf download $(MODEL) model.safetensors tokenizer.json >/dev/null 2>&1 || true
endif

module: configure
	$(NINJA_IN) build _core

product: configure
	$(NINJA_IN) build _core vdcores-bench

everything: configure
	$(NINJA_IN) build

# Each stamp follows the one before, because two runs of pip must not share an environment.
.venv/build.stamp: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'
	$(PIP) --group build
	@touch $@

.venv/package.stamp: .venv/build.stamp
	$(PIP_EDITABLE) .
	@touch $@

.venv/lint.stamp: .venv/package.stamp
	$(PIP) --group lint
	@touch $@

.venv/test.stamp: .venv/lint.stamp
	$(PIP_EDITABLE) '.[test,ray]'
	@touch $@
