PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
BUILD := build/dev
LLVM := 19
SANITIZE ?= compute-sanitizer --error-exitcode 1
JOBS := $(shell nproc)
SOURCES = $(shell find benchmarks examples include python src tests \
            -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

export PATH := $(CURDIR)/$(BIN):$(PATH)
# Most of what pip installs is never imported, so modules are compiled at their first use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup develop demo test lint format bench soak chaos findings fine-tune scale mutants gpu-tree test-gpu bench-gpu clean

# The system's packages, and a virtual environment with Atoll and PyTorch.
setup: $(VENV)/.requirements
	@$(call install,$(if $(wildcard $(BUILD)/tests),ON,OFF))

# The same, with the MPI and Gloo modules and the C++ tests, examples and benchmarks.
develop: $(VENV)/.requirements-dev
	scripts/install-packages engines
	@$(call install,ON)

install = echo "Building Atoll" && $(BIN)/pip install --quiet --no-build-isolation --no-deps \
  --editable . --config-settings build-dir=$(BUILD) --config-settings cmake.define.ATOLL_DEVELOP=$(1)

$(VENV)/.requirements: requirements.txt scripts/install-packages
	scripts/install-packages build
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --no-compile --requirement requirements.txt
	touch $@

$(VENV)/.requirements-dev: requirements-dev.txt $(VENV)/.requirements
	$(BIN)/pip install --no-compile --requirement requirements-dev.txt
	@# A rival to compare with. What it depends on beside SciPy is large, and its rules do without.
	@$(BIN)/pip install --quiet --no-deps byzfl==0.0.11
	touch $@

demo: setup
	$(BIN)/atoll demo $(ARGS)

test: develop
	scripts/install-packages test
	scripts/install-mxnet
	ctest --test-dir $(BUILD) --output-on-failure --parallel $(JOBS)
	$(BIN)/pytest --numprocesses $(JOBS)

lint: develop
	scripts/install-packages lint
	@clang-format-$(LLVM) --dry-run --Werror $(SOURCES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	run-clang-tidy-$(LLVM) -quiet -j $(JOBS) -p $(BUILD) '^$(CURDIR)/[a-z].*(\.cc|/Unity/.*)$$'

format:
	@clang-format-$(LLVM) -i $(SOURCES)
	$(BIN)/ruff check --quiet --fix-only .
	$(BIN)/ruff format --quiet .
	$(BIN)/python -m nanobind.stubgen --quiet --module atoll._core --output-file python/atoll/_core.pyi

bench: develop
	scripts/install-packages bench
	scripts/install-mxnet
	@$(BIN)/pip install --quiet decent-dp==0.2.3
	$(BIN)/python benchmarks/run.py $(ARGS)

# The experiments of docs/tuning.md: make findings ARGS='--data FOLDER'
findings: setup
	$(BIN)/python examples/diloco_findings.py $(ARGS)

SIMULATOR := $(BUILD)/tests/simulation/simulation_test

# A batch is what `make test` runs, with other seeds: 2,000 of training, and fewer of the rest.
soak: develop
	seq $(or $(BATCHES),500) | xargs -P $(JOBS) -I{} \
	  env ATOLL_BATCH={} $(SIMULATOR) --gtest_brief=1 $(ARGS)

scale: develop
	$(SIMULATOR) --gtest_also_run_disabled_tests '--gtest_filter=SimulatedScale.*'

mutants: develop
	$(BIN)/python scripts/mutants.py $(BUILD)

chaos: develop
	scripts/install-packages test
	$(BIN)/python benchmarks/chaos.py $(ARGS)

fine-tune: develop
	scripts/install-packages test
	$(BIN)/python benchmarks/fine_tune.py $(ARGS)

gpu-tree: develop
	scripts/pack-gpu $(BUILD)

# A copy of the checkout that has build/gpu and no .venv runs these as it is, with its own Python.
GPU := $(CURDIR)/build/gpu
PREBUILT := $(and $(wildcard $(GPU)),$(if $(wildcard $(VENV)),,yes))
test-gpu bench-gpu: $(if $(PREBUILT),,gpu-tree)
test-gpu bench-gpu: export PATH := $(GPU)/bin:$(PATH)
test-gpu bench-gpu: export LD_LIBRARY_PATH := $(GPU)/lib$(if $(LD_LIBRARY_PATH),:$(LD_LIBRARY_PATH))
test-gpu bench-gpu: export PYTHONPATH = $(GPU)/python:$(GPU)/backend/$(shell \
  $(firstword $(wildcard $(BIN)/python3) python3) -c 'import sys; print("%d.%d" % sys.version_info[:2])')

test-gpu:
	ATOLL_TEST_GPU=1 $(GPU)/bin/kernels_test --gtest_brief=1
	python3 -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU")'
	python3 -m pytest tests/python/test_gpu.py $(ARGS)
	$(SANITIZE) $(GPU)/bin/kernels_test --gtest_brief=1 '--gtest_filter=*/Gpu*:-*TenThousand*'

bench-gpu:
	python3 benchmarks/gpu.py

clean:
	rm -rf build
