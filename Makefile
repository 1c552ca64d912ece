# Every target installs what it needs into .venv first.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-trino lint bench lock

install: .venv/installed

.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "dwtools needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements.lock uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraint requirements.lock --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/dwtools demo

# The tests start hundreds of processes, and each would compile the package where Python may not cache it.
test: install
	$(BIN)/python -m compileall -q dwtools
	sh tests/support/quickly $(BIN)/python -m pytest -n auto --dist worksteal

# Needs Java 17. TRINO_TESTS holds pytest's arguments.
TRINO_TESTS ?= -m trino
test-trino: install .trino
	$(BIN)/python -m pytest $(TRINO_TESTS)

.trino: | install
	rm -rf $@.part
	$(BIN)/python tests/support/install_trino.py "$(CURDIR)/$@.part"
	mv $@.part $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks

# Pin the newest versions that pyproject.toml allows.
lock:
	$(BIN)/uv pip compile --quiet --upgrade --universal --no-header --no-annotate --extra dev pyproject.toml -o requirements.lock
