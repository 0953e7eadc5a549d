# Each target makes what it needs in .venv, so any of them can be the first command on a fresh clone.

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

.PHONY: serve test test-install test-extras lint

# For example: make serve MODEL=path/to/folder ARGS="--port 8080"
serve: .venv/installed
	$(BIN)/runtime-host serve $(MODEL) $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

# Builds the sdist and the wheel, and installs the wheel as users do. It downloads packages.
test-install: .venv/installed-dev
	$(BIN)/pytest -m 'install and not extras' tests/install $(ARGS)

# Installs the last commit from a git URL, and then each extra. It takes minutes and gigabytes.
test-extras: .venv/installed-dev
	$(BIN)/pytest -m extras tests/install $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("This needs Python 3.11 or later; name one with PYTHON=")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	touch $@ .venv/installed
