# Each target installs what it needs into .venv, and leaves an environment that already has it alone.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --no-compile --constraint constraints.txt --editable
PEER := .venv-litert-torch

# pip compiles no bytecode, since most of it would never be imported. Python must then keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint check-install bench

demo: $(BIN)/edgequant
	$(BIN)/edgequant demo

# ARGS goes to pytest: make test ARGS="-k conv"
test: $(BIN)/pytest
	OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 $(ARGS)

lint: $(BIN)/pytest
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# ARGS chooses the versions and the source: make check-install ARGS="newest --source git+file://localhost$PWD"
check-install:
	$(PYTHON) .ci/check_install.py $(ARGS)

# ARGS chooses suites and workloads: make bench DATA=data ARGS="tflite --workloads kws vww"
bench: .venv/bench.stamp $(PEER)/bench.stamp
	$(BIN)/python -m benchmarks "$(DATA)" $(ARGS)

ifneq ($(filter bench,$(MAKECMDGOALS)),)
ifndef DATA
$(error Name the data folder: make bench DATA=FOLDER. benchmarks/workloads.py lists what it must hold)
endif
endif

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(BIN)/edgequant: | $(BIN)/python
	$(INSTALL) ".[demo]"

$(BIN)/pytest: | $(BIN)/python
	$(INSTALL) ".[dev]"

.venv/bench.stamp: | $(BIN)/python
	$(INSTALL) ".[bench]"
	touch $@

$(PEER)/bench.stamp: benchmarks/litert-torch.txt
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/python -m pip install --requirement $<
	touch $@
