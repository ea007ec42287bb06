"""The contents of `metrics.json`. Scores are in points, from 0 to 100."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clipsieve.benchmarks.benchmark import Benchmark
from clipsieve.benchmarks.bootstrap import Interval, draws, interval
from clipsieve.benchmarks.metrics import METRICS, auc_by_label
from clipsieve.benchmarks.predictions import Predictions

METRICS_FORMAT = 1
MEANS = ("domain", "general", "domain_retrieval", "general_retrieval")

Results = dict[str, Any]
Draws = Mapping[str, Mapping[str, np.ndarray]]  # by model, then by benchmark


def summarize(benchmarks: Sequence[Benchmark], models: Mapping[str, Mapping[str, Predictions]]) -> Results:
    """`models` has the predictions of `base`, and of `adapted` if there is one."""
    drawn = {model: {name: draws(it) for name, it in predictions.items()} for model, predictions in models.items()}
    if "adapted" in drawn:
        drawn["gain"] = {name: drawn["adapted"][name] - base for name, base in drawn["base"].items()}
    members = {mean: [name for name, it in models["base"].items() if it.mean == mean] for mean in MEANS}
    return {
        "format": METRICS_FORMAT,
        "means": {mean: {"benchmarks": names} | _scores(drawn, names) for mean, names in members.items() if names},
        "suites": {},
        "missing": {},
        "benchmarks": {
            it.name: _benchmark(it, {model: predictions[it.name] for model, predictions in models.items()}, drawn)
            for it in benchmarks
        },
    }


def _scores(drawn: Draws, names: Sequence[str]) -> dict[str, Interval]:
    return {model: interval([by_name[name] for name in names]) for model, by_name in drawn.items()}


def _benchmark(benchmark: Benchmark, models: Mapping[str, Predictions], drawn: Draws) -> Results:
    base = models["base"]
    result: Results = {
        "kind": benchmark.kind,
        "task": benchmark.task,
        "metric": benchmark.metric,
        "examples": len(base.rows),
        **_scores(drawn, [benchmark.name]),
        "metrics": {model: _all_metrics(benchmark, it) for model, it in models.items()},
        "identity": base.identity,
        "classes": benchmark.classes,
        "templates": benchmark.templates,
    }
    if benchmark.task == "multilabel":
        areas = {model: auc_by_label(it.rows, np.ones((1, len(it.rows))))[0] for model, it in models.items()}
        result["auc_by_label"] = {model: [None if np.isnan(x) else 100 * x for x in it] for model, it in areas.items()}
        result["undefined_labels"] = [benchmark.classes[it] for it in np.flatnonzero(np.isnan(areas["base"]))]
    return result


def _all_metrics(benchmark: Benchmark, predictions: Predictions) -> dict[str, float]:
    def applies(metric: str) -> bool:
        return not (metric.startswith("worst_group") or (metric == "acc5" and len(benchmark.classes) < 5))

    once = np.ones((1, len(predictions.rows)))
    return {
        name: 100 * float(metric(predictions.rows, once)[0])
        for name, metric in METRICS[benchmark.task].items()
        if name == benchmark.metric or applies(name)
    }
