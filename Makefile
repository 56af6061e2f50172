PYTHON ?= python3
BIN := .venv/bin
FLOORS := .venv-floors
CORE_TESTS := $(addprefix tests/,api quiver trace contract inside inputs models store cli promises)

.PHONY: demo test floors lint docs benchmark

demo: .venv/.base
	$(BIN)/knowmat demo

# In their own order, so that the few long tests of the devices do not start last.
test: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

floors: $(FLOORS)/.ready
	$(FLOORS)/bin/pytest -q -n 2 --dist loadfile $(CORE_TESTS)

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

# uv gives each dependency the lowest version that pyproject.toml allows.
$(FLOORS)/.ready: pyproject.toml
	$(PYTHON) -m venv $(FLOORS)
	$(FLOORS)/bin/pip install -q uv
	$(FLOORS)/bin/uv pip install -q --python $(FLOORS)/bin/python --upgrade \
		--resolution lowest-direct -e ".[hf,tables,studies,cluster,test]"
	touch $@
