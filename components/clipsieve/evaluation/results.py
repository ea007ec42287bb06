"""The contents of `metrics.json`, and the same in words and tables. Scores are in points, from 0 to 100."""

import json
from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from clipsieve.evaluation.bootstrap import Interval, draws, interval
from clipsieve.evaluation.metrics import METRICS, auc_by_label
from clipsieve.evaluation.predictions import Predictions, write_predictions
from clipsieve.readers.benchmarks.benchmark import Benchmark
from clipsieve.readers.catalog import SUITES, CatalogEntry, entries_named, suite
from clipsieve.store.artifacts import Summary

METRICS_FORMAT = 1
MEANS = ("domain", "general", "domain_retrieval", "general_retrieval")

Models = Mapping[str, Mapping[str, Predictions]]  # by model, then by benchmark
Draws = Mapping[str, Mapping[str, np.ndarray]]  # likewise
Results = dict[str, Any]


def write_evaluation(out: Path, benchmarks: Sequence[Benchmark], models: Models, published: Sequence[str]) -> Summary:
    """Writes `predictions/` and `metrics.json`, and gives the figures that MLflow records."""
    for model, found in models.items():
        for predictions in found.values():
            write_predictions(out / "predictions" / model, predictions)
    results = summarize(benchmarks, models, published)
    (out / "metrics.json").write_text(json.dumps(results, indent=1, allow_nan=False), encoding="utf-8")

    def values(scores: Results) -> dict[str, float]:
        return {model: scores[model]["value"] for model in ("base", "adapted", "gain") if model in scores}

    summary: Summary = {name: values(mean) for name, mean in results["means"].items()}
    # A mean over part of a suite must not end up on one chart with the suite's own.
    summary |= {f"{name}_suite": values(mean) for name, mean in results["suites"].items() if mean["complete"]}
    summary["benchmarks"] = {name: values(scores) for name, scores in results["benchmarks"].items()}
    return summary | {"headline": headline(results)}


def summarize(benchmarks: Sequence[Benchmark], models: Models, published: Sequence[str] = ()) -> Results:
    """`models` has the predictions of `base`, and maybe of `adapted`. `published` is `evaluate.benchmarks`."""
    drawn = {model: {name: draws(found[name]) for name in found} for model, found in models.items()}
    if "adapted" in drawn:
        drawn["gain"] = {name: drawn["adapted"][name] - base for name, base in drawn["base"].items()}
    members = {mean: [name for name, base in models["base"].items() if base.mean == mean] for mean in MEANS}
    return {
        "format": METRICS_FORMAT,
        "means": {mean: {"benchmarks": names} | _scores(drawn, names) for mean, names in members.items() if names},
        "suites": {name: _suite(name, models["base"], drawn) for name in SUITES if name in published},
        "missing": {
            entry.name: "not fetched" for entry in entries_named(published) if entry.name not in models["base"]
        },
        "benchmarks": {benchmark.name: _benchmark(benchmark, models, drawn) for benchmark in benchmarks},
    }


def _scores(drawn: Draws, names: Sequence[str]) -> dict[str, Interval]:
    return {model: interval([by_name[name] for name in names]) for model, by_name in drawn.items()}


def _suite(name: str, found: Mapping[str, Predictions], drawn: Draws) -> Results:
    entries = suite(name)
    groups = {
        group: _part(group, [entry for entry in entries if entry.group == group], found, drawn)
        for group in dict.fromkeys(entry.group for entry in entries if entry.group)
    }
    return _part(f"{name} suite", entries, found, drawn) | {"groups": groups}


def _part(title: str, entries: Sequence[CatalogEntry], found: Mapping[str, Predictions], drawn: Draws) -> Results:
    """A mean has the suite's name only if every benchmark is there, at its published size."""
    sizes = {entry.name: entry.size for entry in entries if entry.name in found}
    names = list(sizes)
    resized = [name for name, size in sizes.items() if size not in (None, len(found[name].rows))]
    complete = len(names) == len(entries) and not resized
    caveat = f", {len(resized)} not of the published size" if resized else ""
    label = f"{title} (all {len(names)})" if complete else f"part of {title} ({len(names)} of {len(entries)}{caveat})"
    return {
        "label": label,
        "complete": complete,
        "benchmarks": names,
        "missing": [entry.name for entry in entries if entry.name not in found],
        "not_published_size": resized,
    } | (_scores(drawn, names) if names else {})


def _benchmark(benchmark: Benchmark, models: Models, drawn: Draws) -> Results:
    predictions = {model: found[benchmark.name] for model, found in models.items()}
    base = predictions["base"]
    once = np.ones((1, len(base.rows)))
    metrics = {name: metric for name, metric in METRICS[benchmark.task].items() if _is_reported(name, benchmark)}
    result: Results = {
        "kind": benchmark.kind,
        "task": benchmark.task,
        "metric": benchmark.metric,
        "examples": len(base.rows),
        "groups": None if base.patients is None else int(base.patients.max()) + 1,
        **_scores(drawn, [benchmark.name]),
        "metrics": {
            model: {name: 100 * float(metric(predictions[model].rows, once)[0]) for name, metric in metrics.items()}
            for model in models
        },
        "identity": base.identity,
        "classes": benchmark.classes,
        "templates": benchmark.templates,
    }
    if benchmark.task == "multilabel":
        areas = {model: 100 * auc_by_label(predictions[model].rows, once)[0] for model in models}
        result["auc_by_label"] = {model: [None if np.isnan(auc) else auc for auc in areas[model]] for model in models}
        result["undefined_labels"] = list(compress(benchmark.classes, np.isnan(areas["base"])))
    return result


def _is_reported(metric: str, benchmark: Benchmark) -> bool:
    is_published_figure = (benchmark.metric, metric) == ("worst_region_acc1", "worst_group_acc1")
    says_little = metric.startswith("worst_") or (metric == "acc5" and len(benchmark.classes) < 5)
    return metric == benchmark.metric or is_published_figure or not says_little


def headline(results: Results) -> str:
    lines = []
    for name, mean in results["means"].items():
        members = mean["benchmarks"][0] if len(mean["benchmarks"]) == 1 else f"mean of {len(mean['benchmarks'])}"
        lines.append(f"{name.replace('_', ' ')} ({members}): {_change(mean)}")
    lines += [f"{suite['label']}: {_change(suite)}" for suite in results["suites"].values() if suite["benchmarks"]]
    for name, scores in results["benchmarks"].items():
        if undefined := scores.get("undefined_labels"):
            lines.append(f"{name} has no AUC for {', '.join(undefined)}: no image has it, or all do")
    lines += _about_groups(results["benchmarks"])
    if results["missing"]:
        lines.append(f"missing: {', '.join(results['missing'])}")
    return "\n".join(lines)


def _about_groups(benchmarks: Results) -> list[str]:
    grouped = [f"{scores['groups']:,} of {name}" for name, scores in benchmarks.items() if scores.get("groups")]
    others = [name for name, scores in benchmarks.items() if scores["kind"] == "domain" and not scores.get("groups")]
    lines = [f"intervals resample patient groups: {', '.join(grouped)}"] if grouped else []
    return lines + [f"no patient groups in {', '.join(others)}: intervals resample images"] * bool(others)


def results_table(results: Results) -> str:
    rows = [
        (name, scores["kind"], scores["metric"], f"{scores['examples']:,}", _change(scores))
        for name, scores in results["benchmarks"].items()
    ]
    table = tabulate(rows, ("benchmark", "kind", "metric", "size", "score"), "plain", disable_numparse=True)
    groups = [group for suite in results["suites"].values() for group in suite["groups"].values()]
    means = [f"{group['label']}: {_change(group)}" for group in groups if group["benchmarks"]]
    return "\n".join([table, "", *means, headline(results)])


def _change(scores: Results) -> str:
    if "adapted" not in scores:
        return "{value:.1f} (95% interval {low:.1f} to {high:.1f})".format(**scores["base"])
    gain = "{value:+.1f} (95% interval {low:+.1f} to {high:+.1f})".format(**scores["gain"])
    return f"{scores['base']['value']:.1f} -> {scores['adapted']['value']:.1f}, {gain}"
