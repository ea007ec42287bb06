"""The few lines at the top of a version's page: its base model, its subset and its scores."""

import json
from collections.abc import Mapping
from typing import Any

from tabulate import tabulate

from clipsieve.store.artifacts import Artifact

BENCHMARKS_SHOWN, LONGEST_NAME = 6, 160  # MLflow holds 5,000 characters
# MLflow renders Markdown. Users' names stand only inside these blocks, and never at the start of a line.
BLOCK = "\n\n```\n{}\n```"
SCORES = "\n\nScores, in points:"
TRAINED_ON = {
    "reach": "the subset, and other clean pairs in the target's reach",
    "subset": "the subset",
    "real": "the subset",
    "synthetic": "prototypes",
    "pool": "the whole pool",
    "target": "the target",
}


def describe(tags: Mapping[str, str], inputs: Mapping[str, Artifact], former: str) -> str:
    """A run without benchmarks leaves the scores of the `former` description."""
    trained = inputs["train"].summary
    facts = {"Base model": tags.get("base_model.name")}
    if select := inputs.get("select"):
        named = filter(None, [tags.get("subset.version"), f"{select.summary['pairs']:,} pairs"])
        facts["Subset"] = f"{', '.join(named)}, identity {select.summary['subset']}"
    facts |= {"Pairs from": TRAINED_ON.get(tags.get("train.data", "")), "Scope": trained["scope"]}
    lines = [f"{label:12}{_fitted(value)}" for label, value in facts.items() if value]
    text = f"Adapted on {trained['pairs']:,} pairs." + BLOCK.format("\n".join(lines))
    if evaluation := inputs.get("evaluate"):
        return text + SCORES + BLOCK.format(_scores(json.loads((evaluation.path / "metrics.json").read_bytes())))
    return text + ("".join(former.partition(SCORES)[1:]) or "\n\nIt has not been evaluated.")


def _scores(results: Mapping[str, Any]) -> str:
    """The means of several benchmarks, and then single ones: the domain's first, and the worst first among those."""

    def row(kind: str, name: str, scores: Mapping[str, Any]) -> list[str]:
        change = "{value:+.1f} ({low:+.1f} to {high:+.1f})".format(**scores["gain"])
        return [kind, name, f"{scores['base']['value']:.1f}", f"{scores['adapted']['value']:.1f}", change]

    means = [(kind.replace("_", " "), mean, len(mean["benchmarks"])) for kind, mean in results["means"].items()]
    rows = [row(kind, f"mean of {count}", mean) for kind, mean, count in means if count > 1]
    single = sorted(results["benchmarks"].items(), key=lambda entry: (entry[1]["kind"], entry[1]["gain"]["value"]))
    rows += [row(scores["kind"], _fitted(name), scores) for name, scores in single[:BENCHMARKS_SHOWN]]
    headers = "kind", "benchmark", "base", "adapted", "change (95% interval)"
    table = tabulate(rows, headers, "plain", colalign=("left", "left", "right", "right"), disable_numparse=True)
    more = len(single) - BENCHMARKS_SHOWN
    return table + (f"\nand {more} more, in the run's evaluate/metrics.json" if more > 0 else "")


def one_line(text: str) -> str:
    return " ".join("".join(sign if sign.isprintable() else " " for sign in text).split())


def _fitted(name: str) -> str:
    """Of a long path, the end says the most."""
    line = one_line(name)
    return line if len(line) <= LONGEST_NAME else f"...{line[-LONGEST_NAME:]}"
