# Each target sets up .venv first. Pass arguments as in `make train ARGS="preproc.nm=3"`.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

# Without an NVIDIA GPU, torch comes from its makers' CPU builds if they can be reached.
TORCH_INDEX ?= $(if $(shell command -v nvidia-smi),,https://download.pytorch.org/whl/cpu)

.PHONY: train test lint bench reference

train: .venv/with-test
	$(BIN)/python train.py $(ARGS)

test: .venv/with-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/with-bench
	$(BIN)/python benchmarks/run.py $(ARGS)

reference: .venv/with-test
	$(BIN)/python docs/generate_reference.py

# Installs the package with one of its extras, as in `make .venv/with-dvc`.
.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e '.[$*]'
	@touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' || { echo "chirpmark needs Python 3.14: install it, or name it with PYTHON=" >&2; exit 1; }
	$(PYTHON) -m venv .venv
	$(if $(TORCH_INDEX),$(BIN)/python -m pip install --quiet --disable-pip-version-check --retries 0 --no-deps --index-url $(TORCH_INDEX) 'torch>=2.16' torchaudio 2>/dev/null || true)

# The small install, which tests/test_lite.py runs in.
.venv-lite: lite/pyproject.toml
	$(PYTHON) -m venv --clear $@
	$@/bin/python -m pip install --quiet --disable-pip-version-check ./lite
	@touch $@
