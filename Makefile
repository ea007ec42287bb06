# Every target sets up what it needs, given Python 3.11 or later.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin
EXTRAS := airflow demo dvc s3 server synth

export DO_NOT_TRACK := 1

.PHONY: install demo test lint cluster kills

install: .venv/installed

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv==0.14.0

.venv/installed: pyproject.toml uv.lock | $(UV)
	$(UV) sync --locked --python .tools/bin/python --compile-bytecode $(addprefix --extra ,$(EXTRAS))
	touch $@

demo: install
	$(BIN)/clipsieve demo work/demo

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Slow end-to-end runs, which CI leaves out.

kills: install
	$(BIN)/python e2e/kills.py work/kills

cluster: install  # needs root on Debian
	.ci/platform
	e2e/cluster/run.sh work/cluster
