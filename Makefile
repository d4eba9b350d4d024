VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
# As pip would, but on every core. Some packages hold files that are not meant to compile.
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j0 .venv/lib || true
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# Without bytecode, each of the tests' many processes compiles the project again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test quick lint constraints

install: .venv/installed

demo: install
	$(BIN)/twotower demo

test: .venv/installed-dev
	$(PYTEST)

quick: .venv/installed-dev
	$(PYTEST) -m "not slow"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins what is in .venv, but for a label such as +cpu and for the CUDA libraries that PyTorch pins
# itself, so that the pins hold for each of its builds.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable \
		| sed -E 's/\+.*//; /^(cuda-|nvidia-|triton=)/d' > constraints.txt

# A .venv of another version of Python is replaced.
$(BIN)/python$(VERSION):
	@$(PYTHON) -V | grep -qF ' $(VERSION).' \
		|| { echo 'twotower needs Python $(VERSION): set PYTHON to one.' >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --upgrade pip

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python$(VERSION)
	$(INSTALL) .
	@$(COMPILE)
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python$(VERSION)
	$(INSTALL) '.[dev]'
	@$(COMPILE)
	@touch $@ .venv/installed
