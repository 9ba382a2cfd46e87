# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# A folder of more checkpoints for `make test`, each with a golden.npz.
CHECKPOINTS ?=
# `make test-full` runs its shards one after another. `SHARD=2` runs only that one.
SHARDS ?= 2
SHARD ?= $(shell seq $(SHARDS))
PYTEST = $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(if $(CHECKPOINTS),--checkpoints="$(CHECKPOINTS)")

.PHONY: demo test test-full lint lint-source lint-generated counts bench gpu-report clean

demo: $(VENV)/installed
	$(BIN)/kogc run HuggingFaceTB/SmolLM2-135M-Instruct --prompt "What is the capital of France?"

test: $(VENV)/installed-dev
	$(PYTEST)

# It leaves out what has passed for exactly these files, and keeps its binaries, so it can be stopped and run again.
test-full: export KOGC_TEST_CACHE_DIR ?= $(CURDIR)/.pytest_cache/kernels
test-full: $(VENV)/installed-dev
	@failed=; for shard in $(SHARD); do \
	  echo "shard $$shard of $(SHARDS)"; \
	  $(PYTEST) --full --resume --shard $$shard/$(SHARDS); \
	  case $$? in 0) ;; 1) failed="$$failed $$shard" ;; *) exit 1 ;; esac; \
	done; \
	[ -z "$$failed" ] || { echo "failed shards:$$failed"; exit 1; }

lint: lint-source lint-generated

lint-source: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $$(find templates targets -name '*.h' -o -name '*.cpp')

lint-generated: $(VENV)/installed-dev
	$(BIN)/kogc regen --check

# Options go in COUNTS, as in `make counts COUNTS="'qwen3-8b on mi300x'"`.
counts: $(VENV)/installed-dev
	PYTHONPATH=benchmarks $(BIN)/python -m counts $(COUNTS)

# Builds llama.cpp for this processor the first time, which takes 10 to 20 minutes.
bench: $(VENV)/installed
	$(BIN)/python -m pip install -q llama-cpp-python
	$(BIN)/python benchmarks/versus_llama_cpp.py
	$(BIN)/python benchmarks/quantised.py

# A GPU's machine may have no network, so a Python that already has kogc's dependencies is used as it is.
# Options go in REPORT, as in `make gpu-report REPORT="--out results --seconds 300"`.
gpu-report:
	@python=$(BIN)/python; \
	if [ ! -e $(VENV)/installed ]; then \
	  if $(PYTHON) -c 'import kogc.tools.gpu_report.visit'; then python="$(PYTHON)"; \
	  else $(MAKE) $(VENV)/installed || exit; fi; \
	fi; \
	$$python -m kogc gpu-report --checkpoints tests/cases $(REPORT)

clean:
	rm -rf $(VENV) build dist .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kogc needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	@touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]'
	@touch $@ $(VENV)/installed
