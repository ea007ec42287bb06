# Every target sets up what it needs, given Python 3.11 or later.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin
EXTRAS := airflow demo dvc onnx s3 server synth

export DO_NOT_TRACK := 1

.PHONY: install demo test lint kills lineage forms review cluster bench bench-gpu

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
	$(BIN)/lint-imports

# Slow runs, which CI leaves out.

kills: install
	$(BIN)/python e2e/kills.py work/kills

lineage: install  # needs seaweedfs's `weed` on PATH
	rm -rf work/lineage
	$(BIN)/python e2e/lineage.py work/lineage
	$(BIN)/pytest e2e/test_remote_mlflow.py

forms: install  # needs chromium on PATH
	rm -rf work/forms
	$(BIN)/python e2e/forms.py work/forms

review: install  # needs chromium on PATH
	rm -rf work/review
	$(BIN)/python e2e/review.py work/review

cluster: install  # needs root on Debian, and micromamba
	.ci/platform
	e2e/cluster/run.sh work/cluster

# clip-benchmark fails on NumPy 2.4, so it gets an older one for its one command.
bench: install
	$(BIN)/python perf/startup.py
	$(BIN)/python perf/embed.py
	$(BIN)/python perf/embed.py --model ViT-B-32
	$(BIN)/python perf/operators.py
	$(BIN)/python perf/score.py
	$(BIN)/python perf/kl.py
	$(BIN)/python perf/curate.py
	$(UV) run --no-sync --with clip-benchmark==1.6.2 --with 'numpy<2.3' python perf/evaluate.py
	$(BIN)/python perf/kmeans.py speed

bench-gpu: install
	$(BIN)/python perf/gpu_agreement.py
	$(BIN)/python perf/embed.py
	$(BIN)/python perf/train.py
