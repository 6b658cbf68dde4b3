PYTHON ?= python3
NAME ?= step
BIN := .venv/bin

.PHONY: install demo test test-slow lint bench sandbox

install: sandbox .venv/.installed

demo: install
	$(BIN)/lorimer run examples/quickstart.toml --out runs/quickstart

# Most tests use tiny models, so cores are better spent on more processes than on threads.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=logical --maxprocesses=4 --dist=loadfile

test-slow: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow

lint: .venv/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: install
	@test -f benchmarks/$(NAME)/__main__.py || { echo "There is no benchmark '$(NAME)'. Try NAME=step." >&2; exit 2; }
	@$(BIN)/python -m benchmarks.$(NAME)

sandbox:
	@sh scripts/install-bubblewrap.sh

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Lorimer needs Python 3.11 or later. Name one, like: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@touch $@
