"""Results in words and tables."""

from collections.abc import Sequence
from typing import Any

Results = dict[str, Any]


def headline(results: Results) -> str:
    lines = [f"{name.replace('_', ' ')} ({_members(it)}): {_change(it)}" for name, it in results["means"].items()]
    lines += [f"{it['label']}: {_change(it)}" for it in results["suites"].values() if it["benchmarks"]]
    for name, it in results["benchmarks"].items():
        if undefined := it.get("undefined_labels"):
            lines.append(f"{name} has no AUC for {', '.join(undefined)}: no image has it, or all do")
    return "\n".join(lines + ([f"missing: {', '.join(results['missing'])}"] if results["missing"] else []))


def results_table(results: Results) -> str:
    rows = [
        (name, it["kind"], it["metric"], f"{it['examples']:,}", _change(it))
        for name, it in results["benchmarks"].items()
    ]
    groups = [
        group for suite in results["suites"].values() for group in suite["groups"].values() if group["benchmarks"]
    ]
    means = [f"{it['label']}: {_change(it)}" for it in groups]
    return "\n".join(
        [columns([("benchmark", "kind", "metric", "size", "score"), *rows]), "", *means, headline(results)]
    )


def columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _members(mean: Results) -> str:
    names = mean["benchmarks"]
    return str(names[0]) if len(names) == 1 else f"mean of {len(names)}"


def _change(scores: Results) -> str:
    if "adapted" not in scores:
        return "{value:.1f} (95% interval {low:.1f} to {high:.1f})".format(**scores["base"])
    gain = "{value:+.1f} (95% interval {low:+.1f} to {high:+.1f})".format(**scores["gain"])
    return f"{scores['base']['value']:.1f} -> {scores['adapted']['value']:.1f}, {gain}"
