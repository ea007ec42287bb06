"""A comparison as a table, a CSV file, a plot and MLflow runs."""

import csv
from pathlib import Path
from typing import Any

from tabulate import tabulate

from clipsieve.registry.comparisons import Child

BASE, TARGET, POOL, CLEAN_POOL = "base model", "target alone", "whole pool", "clean pool"
BASELINE_STYLES = {BASE: ":", TARGET: "-.", POOL: "-", CLEAN_POOL: "--"}
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9")
INK = "#3b4450"
MARKERS = "osD^v"
INTERVAL = "low", "value", "high"

Comparison = dict[str, Any]  # the contents of `compare.json`


def as_table(comparison: Comparison) -> str:
    lines = []
    for row in comparison["results"]:
        line = [row["method"], _percent(row["fraction"]), f"{row['pairs']:,}"]
        line += [text.format(**row["accuracy"]) for text in ("{value:.1f}", "{low:.1f} to {high:.1f}")]
        if row["method"] != POOL:
            line += [text.format(**row["against_pool"]) for text in ("{value:+.1f}", "{low:+.1f} to {high:+.1f}")]
        lines.append(line)
    headers = "", "budget", "pairs", "accuracy", "95% interval", "vs whole pool", "95% interval"
    table = tabulate(lines, headers, "plain", colalign=("left", *["right"] * 6), disable_numparse=True)
    return f"{table}\n\n{_conditions(comparison)}"


def write_csv(comparison: Comparison, file: Path) -> None:
    rows = [_flat(row) for row in comparison["results"]]
    with file.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def write_plot(comparison: Comparison, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.6), dpi=120, layout="constrained")
    axes = figure.subplots()
    methods, fractions = comparison["request"]["methods"], comparison["request"]["fractions"]
    for number, method in enumerate(methods):
        intervals = [row["accuracy"] for row in comparison["results"] if row["method"] == method]
        low, values, high = ([interval[point] for interval in intervals] for point in INTERVAL)
        aside = 1.02 ** (number - (len(methods) - 1) / 2)  # so that the intervals do not hide each other
        x, colour = [aside * fraction for fraction in fractions], COLOURS[number % len(COLOURS)]
        axes.vlines(x, low, high, colour, alpha=0.5)
        axes.plot(x, values, color=colour, marker=MARKERS[number % len(MARKERS)], label=method)
    for number, row in enumerate(row for row in comparison["results"] if row["method"] in BASELINE_STYLES):
        accuracy, style = row["accuracy"], BASELINE_STYLES[row["method"]]
        x = fractions[-1] * 1.25 * 1.06**number  # its interval stands to the right of the selectors
        axes.axhline(accuracy["value"], color=INK, linestyle=style, linewidth=1, label=row["method"])
        axes.plot([x] * 3, [accuracy[point] for point in INTERVAL], f"_{style}", color=INK, linewidth=1)
    axes.set(xscale="log", xlim=(fractions[0] / 1.25, fractions[-1] * 1.6))
    axes.set(xlabel="budget (share of the pool)", ylabel="accuracy (%), with 95% intervals")
    axes.set_xticks(fractions, list(map(_percent, fractions)))
    axes.set_title(_conditions(comparison), loc="left", fontsize=9)
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(file)


def as_children(comparison: Comparison) -> list[Child]:
    shared = {name: value for name, value in comparison["request"].items() if name not in ("methods", "fractions")}
    children = []
    for row in comparison["results"]:
        metrics = _flat(row)
        params = {name: metrics.pop(name) for name in ("method", "fraction")}
        children.append(Child(f"{row['method']} {_percent(row['fraction'])}".strip(), params | shared, metrics))
    return children


def _conditions(comparison: Comparison) -> str:
    request, classes = comparison["request"], comparison["classes"]
    among = f"{request['choices']} of the" if request["choices"] < classes else "all"
    seeds = f"{request['seeds']} seed{'s' * (request['seeds'] > 1)}"
    added = " The rest of the target is added to the pool's pairs." if request["with_target"] else ""
    if (groups := comparison["held_out_groups"]) < comparison["held_out_pairs"]:
        added += f" Intervals resample {groups:,} patient groups."
    else:
        added += " No two images are known to share a patient."
    return (
        f"Each of {comparison['held_out_pairs']:,} held-out images picks from {among} {classes:,} "
        f"captions or classes.\nHeads trained for {request['steps']:,} steps "
        f"({comparison['clean_pool_steps']:,} on the clean pool), {seeds}.{added}"
    )


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    flat = {name: row[name] for name in ("method", "fraction", "pairs")}
    for name in ("accuracy", "against_pool"):
        flat |= {name: row[name]["value"], f"{name}_low": row[name]["low"], f"{name}_high": row[name]["high"]}
    return flat


def _percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{100 * fraction:g}%"
