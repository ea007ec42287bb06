"""Results in words and tables."""

from typing import Any

from tabulate import tabulate

Results = dict[str, Any]


def headline(results: Results) -> str:
    lines = []
    for name, mean in results["means"].items():
        members = mean["benchmarks"][0] if len(mean["benchmarks"]) == 1 else f"mean of {len(mean['benchmarks'])}"
        lines.append(f"{name.replace('_', ' ')} ({members}): {_change(mean)}")
    lines += [f"{suite['label']}: {_change(suite)}" for suite in results["suites"].values() if suite["benchmarks"]]
    for name, scores in results["benchmarks"].items():
        if undefined := scores.get("undefined_labels"):
            lines.append(f"{name} has no AUC for {', '.join(undefined)}: no image has it, or all do")
    if results["missing"]:
        lines.append(f"missing: {', '.join(results['missing'])}")
    return "\n".join(lines)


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
