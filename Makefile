# Every target makes its own virtual environment first. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable

.PHONY: demo test test-lowest test-engines check-hip gpu-check lint bench clean

# Serve a queue of prompts with a real model. Pass flags as ARGS="--slots 8".
demo: $(VENV)/.examples
	$(BIN)/python examples/inflight_batching.py $(ARGS)

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 $(ARGS)

# The parameters, their readers and the compiler, under the oldest dependencies that are allowed.
test-lowest: $(VENV)/.dev $(VENV)/.lowest
	PYTHONPATH=$(VENV)/lowest LD_LIBRARY_PATH=$(VENV)/lowest/nvidia/cuda_nvrtc/lib OMP_NUM_THREADS=1 \
	  $(BIN)/python -m pytest -m "not model" tests/project/lowest.py tests/stored \
	  tests/integrations/test_params.py tests/integrations/test_requests.py

# Real vLLM and SGLang on the CPU, each in an environment of its own. ARGS="vllm" picks one.
test-engines:
	$(PYTHON) -m tests.engines.run $(ARGS)

# The kernels for AMD, with no GPU. Needs micromamba and x86-64 Linux.
check-hip: $(VENV)/.dev $(VENV)/.rocm
	DECODING_TEST_HIPRTC=$(VENV)/rocm/lib/libhiprtc.so \
	  DECODING_TEST_HIP_HEADERS=$(VENV)/rocm/triton/triton/backends/amd/include \
	  OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 tests/hip $(ARGS)

# Needs an NVIDIA GPU, and compute-sanitizer from the CUDA toolkit. Each line also runs by itself.
gpu-check: $(VENV)/.dev
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 8 -m gpu
	$(BIN)/python -m tests.gpu_checks.sanitize
	$(BIN)/python -m tests.gpu_checks.exactness
	$(BIN)/python -m tests.gpu_checks.soak

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(shell find kernels examples tests -name '*.cu' -o -name '*.cuh')
	$(BIN)/mypy

bench: $(VENV)/.examples
	$(BIN)/python -m decoding.bench $(ARGS)

clean:
	rm -rf build dist *.egg-info .venv .mypy_cache .pytest_cache .ruff_cache .hypothesis

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.lowest: constraints-lowest.txt | $(BIN)/pip
	rm -rf $(VENV)/lowest
	$(BIN)/python -m pip install --target $(VENV)/lowest --requirement $<
	touch $@

# conda-forge's HIP comes without its headers. Triton's wheel carries them.
$(VENV)/.rocm: | $(BIN)/pip
	micromamba create --yes --prefix $(abspath $(VENV))/rocm --override-channels --channel conda-forge \
	  hip-runtime-amd=6.3.3
	$(BIN)/python -m pip install --no-deps --no-compile --target $(VENV)/rocm/triton triton==3.6.0
	touch $@

# The stamp is named after the extra that it installs.
$(VENV)/.examples $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[$*]"
	touch $@
