PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
READY := .venv/.ready

.PHONY: install demo test lint

install: $(READY)

$(READY): requirements.txt pyproject.toml setup.py
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "error: Python 3.11 or later is needed. Name one: make PYTHON=python3.12")'
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --requirement requirements.txt
	.venv/bin/python -m pip install --quiet --no-deps --editable .
	touch $@

demo: $(READY)
	@demo/run.sh

test: $(READY)
	.venv/bin/python -m pytest --numprocesses=2 --dist=loadfile

# mypy cannot follow setup.py's mapping of folders, so it gets the package as a folder of links.
lint: $(READY)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	mkdir -p .venv/typed/bertforge
	for folder in files preprocessing kernels model tasks train cli; do ln -sfn ../../../$$folder .venv/typed/bertforge/; done
	cd .venv/typed && ../bin/mypy --config-file ../../pyproject.toml -p bertforge
