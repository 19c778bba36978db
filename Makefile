PYTHON ?= python3
BIN := .venv/bin
# Without the compatible mode, a script beside a clone called sagepipe would import that folder.
PIP := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt --config-settings editable_mode=compat

# Each lane of tests is one process with one thread. There are more lanes than cores, so the cores stay busy to the end.
LANES := OMP_NUM_THREADS=1 $(MAKE) --no-print-directory --keep-going
# The lanes take about equally long.
JOBS_LANE := tests/jobs tests/pipeline/stores
PIPELINE_LANE := $(addprefix tests/pipeline/,inference nn tasks training)
# The tests start many Python processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo lint test test-jobs test-pipeline test-rest test-slow test-slow-pipeline test-slow-rest test-gpu test-lowest test-multi-host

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

test: install .venv/seaweedfs
	+$(LANES) --jobs 4 lint test-jobs test-pipeline test-rest

# Of the three lanes, only this one starts a Ray cluster.
test-jobs: install
	$(BIN)/pytest -q -m 'not slow' $(JOBS_LANE)

test-pipeline: install
	$(BIN)/pytest -q -m 'not slow' $(PIPELINE_LANE)

test-rest: install
	$(BIN)/pytest -q -m 'not slow' $(addprefix --ignore ,$(JOBS_LANE) tests/multi_host tests/gpu $(PIPELINE_LANE))

test-slow: install .venv/seaweedfs .venv/azurite
	+$(LANES) --jobs 3 test-slow-pipeline test-slow-rest test-gpu test-multi-host test-lowest

# What the three lanes of `test` leave out: matrices of settings, and most jobs that go through several commands on disk.
test-slow-pipeline: install
	$(BIN)/pytest -q -m slow tests/pipeline

test-slow-rest: install
	$(BIN)/pytest -q -m slow $(addprefix --ignore tests/,pipeline multi_host gpu)

# Each host is a network namespace, which needs root.
test-multi-host: install
	$(BIN)/pytest -q tests/multi_host

# On this machine's GPUs. With none, on a stand-in device, which needs a C++ compiler.
test-gpu: install
	$(BIN)/python -m tests.gpu -q

# A short job on the oldest Python and libraries that pyproject.toml admits. It needs micromamba.
test-lowest: install
	$(BIN)/python -m tests.lowest .venv/lowest
