PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
READY := .venv/.ready
# Or each of the hundreds of processes that the tests start would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-quick lint docs kernel-report cpu-speed save-speed preprocess-speed task-scores embed-memory
.PHONY: on-budget class-memory convergence recipe width objectives ablation adaptation modernbert-tiny gpu-check gpu-wheels
.PHONY: preprocess-profile filters near-duplicates fp8-accuracy

install: $(READY)

# pip goes first: before 23.1, as on Debian 12, it cannot build every package that comes without a wheel.
$(READY): requirements.txt pyproject.toml setup.py
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "error: Python 3.11 or later is needed. Name one: make PYTHON=python3.12")'
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint requirements.txt pip
	.venv/bin/python -m pip install --quiet --requirement requirements.txt
	.venv/bin/python -m pip install --quiet --no-deps --editable .
	touch $@

demo: $(READY)
	@demo/run.sh

# Whole files, so that their fixtures are made once, and in the order that tests/conftest.py gives them.
# With one thread each, as the idle threads of NumPy would spin on the other workers' cores.
PYTEST := OMP_NUM_THREADS=1 .venv/bin/python -m pytest --dist=loadfile --no-loadscope-reorder

# Three workers keep two cores busy while a test waits for Slurm, a download or a time-out.
test: $(READY)
	$(PYTEST) --numprocesses=3 $(ARGS)

test-quick: $(READY)
	$(PYTEST) --numprocesses=2 -m "not slow and not large" $(ARGS)

docs: $(READY)
	.venv/bin/python docs/write_keys.py >docs/keys.md.new && mv docs/keys.md.new docs/keys.md

# The package as a folder of links, for mypy and import-linter, which cannot follow setup.py's mapping.
LINKED := build/linked
$(LINKED):
	mkdir -p $@/bertforge
	for folder in files preprocessing kernels model tasks train cli conf; do ln -s ../../../$$folder $@/bertforge/; done
	ln -s ../../benchmarks $@/

lint: $(READY) | $(LINKED)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	cd $(LINKED) && $(BIN)/mypy --config-file ../../pyproject.toml -p bertforge -p benchmarks
	cd $(LINKED) && $(BIN)/lint-imports --no-cache --no-logo ../../pyproject.toml

# TRITON=3.6.0 reports on that version instead of the pinned one.
OTHER_TRITON := $(if $(TRITON),$(CURDIR)/.venv/triton-$(TRITON))
$(CURDIR)/.venv/triton-%: | $(READY)
	.venv/bin/python -m pip install --quiet --no-deps --target $@ triton==$*

OLDEST_TRITON := $(CURDIR)/.venv/triton-3.6.0
kernel-report: $(READY) $(OTHER_TRITON) $(OLDEST_TRITON)
	PYTHONPATH=$(OTHER_TRITON) .venv/bin/python -m benchmarks.kernel_report --oldest-triton=$(OLDEST_TRITON) $(ARGS)

cpu-speed: $(READY)
	.venv/bin/python -m benchmarks.cpu_speed "$(or $(DATA),data/shards)" $(ARGS)

save-speed: $(READY)
	.venv/bin/python -m benchmarks.save_speed "$(or $(DATA),data/shards)" $(ARGS)

on-budget: $(READY)
	.venv/bin/python -m benchmarks.on_budget "$(or $(DATA),data/shards)" $(ARGS)

# A peer that cannot share an environment with our own version.
NEW_TOKENIZERS := $(CURDIR)/.venv/tokenizers-1.0.1
$(CURDIR)/.venv/tokenizers-%: | $(READY)
	.venv/bin/python -m pip install --quiet --no-deps --target $@ tokenizers==$*

preprocess-speed: $(READY) $(NEW_TOKENIZERS)
	.venv/bin/python -m benchmarks.preprocess_speed "$(CORPUS)" --other-tokenizers=$(NEW_TOKENIZERS) $(ARGS)

preprocess-profile: $(READY)
	.venv/bin/python -m benchmarks.preprocess_profile "$(CORPUS)" $(ARGS)

filters: $(READY)
	.venv/bin/python -m benchmarks.filters --data "$(or $(DATA),../shared/data)" $(ARGS)

near-duplicates: $(READY)
	.venv/bin/python -m benchmarks.near_duplicates $(ARGS)

task-scores: $(READY)
	.venv/bin/python -m benchmarks.task_scores "$(TASKS)" $(ARGS)

embed-memory: $(READY)
	.venv/bin/python -m benchmarks.embed_memory "$(CORPUS)" $(ARGS)

class-memory: $(READY)
	.venv/bin/python -m benchmarks.class_memory $(ARGS)

# Each keeps its runs, figures and plot in runs/learning, and goes on from there.
convergence recipe width objectives ablation adaptation: $(READY)
	.venv/bin/python -m benchmarks.$@ --data "$(or $(DATA),../shared/data)" $(ARGS)

fp8-accuracy: $(READY)
	.venv/bin/python -m benchmarks.fp8_accuracy --data "$(or $(DATA),../shared/data)" $(ARGS)

# Its loss and its speed on one core, beside a plain `transformers` loop's.
modernbert-tiny: export OMP_NUM_THREADS = 1
modernbert-tiny: $(READY)
	$(MAKE) convergence ARGS="--model=modernbert_tiny --steps=300 --batch-size=4"
	$(MAKE) cpu-speed DATA=runs/learning/shards-bytelevel ARGS="--only=modernbert_tiny --batch-size=4 --cpu-time --rounds=5"

# Uses the Python on PATH if there is no .venv, and installs nothing into it.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

# For a GPU machine with no network: run this elsewhere, and copy build/gpu-wheels along with the checkout.
gpu-wheels: $(READY)
	.venv/bin/python -m benchmarks.gpu_packages $(or $(GPU_PYTHON),3.12)
