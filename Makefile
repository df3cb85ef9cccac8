PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup demo test test-long lint benchmark schema

setup: $(READY)

$(READY): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gsqflow needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: $(READY)
	$(BIN)/snakemake --cores all

# Compiled first, or PYTHONDONTWRITEBYTECODE would slow each process that the tests start.
test: $(READY)
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not long"

# Three processes for two cores, since the Slurm test mostly waits.
test-long: $(READY)
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m long

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/snakefmt --check Snakefile rules
	$(BIN)/python .ci/lint_workflow.py
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python .ci/lint_cycles.py

benchmark: $(READY)
	$(BIN)/python benchmarks/pipeline.py results/demo $(MAKE) demo

schema: $(READY)
	$(BIN)/python -c 'import json; from gsqflow.config.schema import Config; print(json.dumps(Config.model_json_schema(), indent=2))' > config/schema.json
