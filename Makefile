# The environments live outside the checkout, and are made on first use. tests/envs lists them.
export GUARD_TEST_ENVS ?= $(HOME)/.cache/cuda-init-guard-dev
BIN = $(GUARD_TEST_ENVS)/dev/bin
PYTEST = -m pytest -q -n auto --maxprocesses 4 --dist worksteal
CUDA_BUILDS = env-torch23 env-torch214
LIBRARIES = $(CUDA_BUILDS) env-deepspeed env-vllm
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-unit lint test-cuda test-pythons corpus bench
.NOTPARALLEL:

# Status 1 means findings, which is what the example is for.
demo: env-dev
	cd examples/late_device_list && $(BIN)/cuda-init-guard run --simulate-gpus 4 -- $(BIN)/python serve.py; test $$? = 1

test: env-dev
	$(BIN)/python $(PYTEST) -m "not cuda_build and not corpus"

test-unit: env-dev
	$(BIN)/python -m pytest -q tests/unit

lint: env-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports --no-cache

test-cuda: env-dev $(CUDA_BUILDS)
	$(BIN)/python $(PYTEST) -m cuda_build

test-pythons: env-python310 env-python313
	for name in python310 python313; do \
	  $(GUARD_TEST_ENVS)/$$name/bin/python $(PYTEST) -m "not (torch or cuda_build or corpus or real_gpu)" || exit; \
	done

corpus: env-dev $(LIBRARIES)
	$(BIN)/python $(PYTEST) -m corpus

# `make bench ONLY="cost scale"` runs a part.
bench: env-dev $(LIBRARIES)
	PYTHONPATH=tests $(BIN)/python -m benchmarks $(ONLY)

env-%:
	@tests/envs/prepare $*
