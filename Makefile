# Every target sets up what it needs, given Python 3.11 or later.
PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin
EXTRAS := airflow demo dvc onnx s3 server synth

export DO_NOT_TRACK := 1

.PHONY: install demo test lint kills lineage forms review cluster bench bench-avx2 bench-data bench-gpu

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
bench: install  # its last two lines need chromium on PATH
	$(BIN)/python perf/startup.py
	$(BIN)/python perf/embed.py
	$(BIN)/python perf/embed.py --model ViT-B-32
	$(BIN)/python perf/feed.py
	$(BIN)/python perf/screen.py
	$(BIN)/python perf/operators.py
	$(BIN)/python perf/score.py
	$(BIN)/python perf/kl.py
	$(BIN)/python perf/curate.py
	$(BIN)/python perf/scale.py
	$(UV) run --no-sync --with clip-benchmark==1.6.2 --with 'numpy<2.3' python perf/evaluate.py
	$(BIN)/python perf/kmeans.py speed
	$(BIN)/python perf/precision.py
	$(BIN)/python perf/caption_windows.py
	$(BIN)/python perf/readers.py
	$(BIN)/python perf/pixels.py
	$(BIN)/python perf/second_runs.py
	$(BIN)/python perf/report.py
	$(BIN)/python perf/export.py
	$(BIN)/python perf/review.py --rows 20000
	$(BIN)/python perf/review.py

bench-avx2: install  # needs a C compiler, and Linux on x86
	mkdir -p work
	$(CC) -shared -fPIC perf/without_avx512.c -o work/without_avx512.so
	LD_PRELOAD=$(CURDIR)/work/without_avx512.so $(BIN)/python perf/precision.py $(POOLS)

# On the sample that docs/reproducing.md describes. The last three lines take hours on a CPU.
FEATURES = $(DATA)/features
GENERAL = $(FEATURES)/benchmarks $(DATA)/general/features/benchmarks
bench-data: install
	$(if $(DATA),,$(error name the sample of real data, as in: make bench-data DATA=PATH))
	rm -rf work/bench
	$(BIN)/python perf/heads.py work/bench $(FEATURES) pool $(GENERAL)
	$(BIN)/python perf/heads.py work/bench $(FEATURES) noisy_pool $(GENERAL)
	$(BIN)/python perf/subsets.py $(FEATURES) $(DATA)/benchmarks work/bench
	$(BIN)/python perf/review_quality.py $(FEATURES) work/bench
	$(BIN)/python perf/long_captions.py $(DATA)/pool $(FEATURES)/pool --source medpix
	$(BIN)/python perf/format_agreement.py $(DATA)/pool
	$(BIN)/python perf/precision.py $(DATA)/pool
	$(BIN)/python perf/screen_quality.py $(DATA) work/bench/screen
	$(BIN)/python perf/screen.py --data $(DATA)
	$(BIN)/python perf/backbone_subsets.py work/bench $(DATA) $(FEATURES)
	$(BIN)/python perf/backbone_subsets.py work/bench $(DATA) $(FEATURES) --swap 0.3
	$(BIN)/python perf/adapt.py $(DATA) --epochs 3

bench-gpu: install
	$(BIN)/python perf/gpu.py
