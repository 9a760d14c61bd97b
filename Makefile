PYTHON ?= python3
BIN := .venv/bin
CONTRACT := integration_tests/test_contract.py integration_tests/test_features.py \
	integration_tests/test_export.py integration_tests/storage/test_formats.py ax_rho/data/tables

.PHONY: install demo docs test test-oldest lint
install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch==2.13.0
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

# The API reference, in build/api. A warning is an error.
docs: install
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs/api build/api

# One thread for each worker: the tests are many and small.
test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile

# The contract tests on the oldest releases that pyproject.toml allows. Torch's is a download of
# 3 GB, so it is tried only by `make test-oldest OLDEST_TORCH=2.9.0`, the oldest that writes ONNX.
OLDEST_TORCH ?= 2.13.0
test-oldest:
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/pip install --quiet --constraint constraints-oldest.txt torch==$(OLDEST_TORCH) --editable '.[test]'
	OMP_NUM_THREADS=1 .venv-oldest/bin/python -m pytest --numprocesses=2 $(CONTRACT)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
