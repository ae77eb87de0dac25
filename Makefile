PYTHON ?= python3
BIN := .venv/bin
# For compute nodes, which may be offline: nothing is installed, and without .venv it is the active environment.
AS_IT_IS := PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH} $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
SLURM_TESTS := tests/support/with-slurm $(BIN)/pytest -m slurm tests/cluster/test_slurm.py
OLDEST := torch==2.11.0 torchvision==0.26.0 transformers==5.17.0 huggingface-hub==1.33.0 webdataset==0.2.48

.PHONY: install demo check test test-main test-kernels test-slurm-requeues test-slurm-events test-oldest test-gpu lint bench bench-all tune

install: .venv/installed

demo: .venv/installed
	$(BIN)/shardencode demo

check: lint
	$(BIN)/pytest -n 2 --dist worksteal -q -r fE --quick

# In pairs, of which one part mostly waits.
test: .venv/installed-dev
	$(MAKE) --jobs 2 --output-sync test-main test-slurm-requeues
	$(SLURM_TESTS) -k 64_ranks
	$(MAKE) --jobs 2 --output-sync test-slurm-events test-kernels

test-main: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m 'not slurm and not kernels'

test-slurm-requeues: .venv/installed-dev
	$(SLURM_TESTS) -k comes_back

test-slurm-events: .venv/installed-dev
	$(SLURM_TESTS) -k 'not 64_ranks and not comes_back'

test-kernels: .venv/installed-dev
	TRITON_INTERPRET=1 $(BIN)/pytest -m kernels tests/networks

# No plugins, because the newer Hub client announces one that the older lacks.
test-oldest: .venv/installed-dev .venv/oldest/installed
	PYTHONPATH=$(CURDIR)/.venv/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest tests/jobs/test_coyo.py -k 'scripts_output or multipart and not seaweed'

test-gpu:
	$(AS_IT_IS) -m pytest -m 'gpu or kernels' tests/test_gpu.py tests/networks

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed
	$(BIN)/python -m benchmarks main_job

bench-all: .venv/installed-dev
	$(BIN)/python -m benchmarks

tune:
	$(AS_IT_IS) -m benchmarks.tune

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "shardencode needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[dev]'
	$(BIN)/python -m pip install --no-deps embedding-reader # It pins an old pandas, and runs on the new one.
	@touch $@ .venv/installed

# Laid over .venv, whose CUDA libraries it borrows. The older Hub client needs httpx.
.venv/oldest/installed: pyproject.toml | $(BIN)/python
	rm -rf $(@D)
	$(BIN)/python -m pip install --no-deps --target $(@D) $(OLDEST) httpx httpcore
	ln -s "$$(echo $(CURDIR)/.venv/lib/python*/site-packages)/nvidia" $(@D)/
	@touch $@
