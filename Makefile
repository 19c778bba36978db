PYTHON ?= python3
BIN := .venv/bin
# Without the compatible mode, a script beside a clone called sagepipe would import that folder.
PIP := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt --config-settings editable_mode=compat

.PHONY: install demo test test-gpu test-jobs test-multi-host test-rest test-lowest lint

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) -e '.[test]'
	touch $@

# The product alone, without the extras and the tools of the tests.
.venv/bin/sagepipe:
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) -e .

demo: .venv/bin/sagepipe
	$(BIN)/sagepipe demo

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# A real S3 server for the tests. Without micromamba, or `weed` on the PATH, those tests are skipped.
.venv/seaweedfs: | install
	if command -v micromamba; then micromamba create -q -y -p $(CURDIR)/$@ -c conda-forge seaweedfs=4.18; fi

# Azure's emulator. Without npm, its test is skipped.
.venv/azurite: | install
	if command -v npm; then npm install --silent --no-audit --no-fund --prefix $@ azurite@3.37.0; fi

test: lint .venv/seaweedfs .venv/azurite
	OMP_NUM_THREADS=1 $(MAKE) --jobs 2 test-jobs test-multi-host test-rest test-gpu test-lowest

# A short job on the oldest Python and libraries that pyproject.toml admits. It needs micromamba.
test-lowest: install
	$(BIN)/python -m tests.lowest .venv/lowest

# On this machine's GPUs. With none, on a stand-in device, which needs a C++ compiler.
test-gpu: install
	$(BIN)/python -m tests.gpu -q

test-multi-host:
	$(BIN)/pytest -q tests/multi_host

test-jobs:
	$(BIN)/pytest -q tests/jobs

test-rest:
	$(BIN)/pytest -q --ignore tests/multi_host --ignore tests/jobs
