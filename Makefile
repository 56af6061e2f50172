PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs benchmark

demo: .venv/.base
	$(BIN)/knowmat demo

test: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --cache-dir .imports_cache

docs: .venv/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

benchmark: .venv/.dev
	$(BIN)/python -m benchmarks.matrix

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/.docs: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[docs]"
	touch $@ .venv/.base

# torchattacks pins a `requests` that breaks huggingface_hub, so it comes without its dependencies.
.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[dev]"
	$(BIN)/pip install -q --no-deps "torchattacks>=3.5,<4"
	touch $@ .venv/.base .venv/.docs
