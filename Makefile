PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint bench bench-all tune

install: .venv/installed

demo: .venv/installed
	$(BIN)/shardencode demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 -m 'not slurm'
	tests/support/with-slurm $(BIN)/pytest -m slurm

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed
	$(BIN)/python -m benchmarks main_job

bench-all: .venv/installed-dev
	$(BIN)/python -m benchmarks

tune: .venv/installed-dev
	$(BIN)/python -m benchmarks.tune

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "shardencode needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[dev]'
	@touch $@ .venv/installed
