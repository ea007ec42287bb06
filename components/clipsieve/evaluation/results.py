"""The contents of `metrics.json`. Scores are in points, from 0 to 100."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clipsieve.evaluation.benchmark import Benchmark
from clipsieve.evaluation.bootstrap import Interval, draws, interval
from clipsieve.evaluation.metrics import METRICS, auc_by_label
from clipsieve.evaluation.predictions import Predictions
from clipsieve.readers.catalog import SUITES, Entry, entries_named, suite

METRICS_FORMAT = 1
MEANS = ("domain", "general", "domain_retrieval", "general_retrieval")

Results = dict[str, Any]
Draws = Mapping[str, Mapping[str, np.ndarray]]  # by model, then by benchmark


def summarize(
    benchmarks: Sequence[Benchmark], models: Mapping[str, Mapping[str, Predictions]], published: Sequence[str] = ()
) -> Results:
    """`models` has the predictions of `base`, and maybe of `adapted`. `published` is `evaluate.benchmarks`."""
    drawn = {model: {name: draws(it) for name, it in predictions.items()} for model, predictions in models.items()}
    if "adapted" in drawn:
        drawn["gain"] = {name: drawn["adapted"][name] - base for name, base in drawn["base"].items()}
    members = {mean: [name for name, it in models["base"].items() if it.mean == mean] for mean in MEANS}
    return {
        "format": METRICS_FORMAT,
        "means": {mean: {"benchmarks": names} | _scores(drawn, names) for mean, names in members.items() if names},
        "suites": {name: _suite(name, models["base"], drawn) for name in SUITES if name in published},
        "missing": {it.name: "not fetched" for it in entries_named(published) if it.name not in models["base"]},
        "benchmarks": {
            it.name: _benchmark(it, {model: predictions[it.name] for model, predictions in models.items()}, drawn)
            for it in benchmarks
        },
    }


def _scores(drawn: Draws, names: Sequence[str]) -> dict[str, Interval]:
    return {model: interval([by_name[name] for name in names]) for model, by_name in drawn.items()}


def _suite(name: str, found: Mapping[str, Predictions], drawn: Draws) -> Results:
    entries = suite(name)
    groups = {group: [it for it in entries if it.group == group] for group in dict.fromkeys(it.group for it in entries)}
    return _part(f"{name} suite", entries, found, drawn) | {
        "groups": {group: _part(group, members, found, drawn) for group, members in groups.items() if group}
    }


def _part(title: str, entries: Sequence[Entry], found: Mapping[str, Predictions], drawn: Draws) -> Results:
    """A mean has the suite's name only if every benchmark is there, at its published size."""
    names = [it.name for it in entries if it.name in found]
    resized = [it.name for it in entries if it.name in found and it.size not in (None, len(found[it.name].rows))]
    complete = len(names) == len(entries) and not resized
    caveat = f", {len(resized)} not of the published size" if resized else ""
    return {
        "label": f"{title} (all {len(names)})"
        if complete
        else f"part of {title} ({len(names)} of {len(entries)}{caveat})",
        "complete": complete,
        "benchmarks": names,
        "missing": [it.name for it in entries if it.name not in found],
        "not_published_size": resized,
    } | (_scores(drawn, names) if names else {})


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
        result["undefined_labels"] = [benchmark.classes[int(it)] for it in np.flatnonzero(np.isnan(areas["base"]))]
    return result


def _all_metrics(benchmark: Benchmark, predictions: Predictions) -> dict[str, float]:
    def applies(metric: str) -> bool:
        if (benchmark.metric, metric) == ("worst_region_acc1", "worst_group_acc1"):  # the one in published tables
            return True
        return not (metric.startswith("worst_") or (metric == "acc5" and len(benchmark.classes) < 5))

    once = np.ones((1, len(predictions.rows)))
    return {
        name: 100 * float(metric(predictions.rows, once)[0])
        for name, metric in METRICS[benchmark.task].items()
        if name == benchmark.metric or applies(name)
    }
