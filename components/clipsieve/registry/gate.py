"""The rule that a model must meet to become champion."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

import numpy as np

from clipsieve.errors import UserError
from clipsieve.evaluation.bootstrap import Drawn, draw_folder, interval, require_same_benchmarks
from clipsieve.settings.results import Promote


class Change(TypedDict):
    """In points, with its paired bootstrap interval."""

    change: float
    low: float
    high: float


class Changes(TypedDict):
    domain: Change | None
    general: Change | None
    benchmarks: dict[str, Change]


@dataclass(frozen=True)
class Verdict:
    reasons: list[str]  # for refusing; a model passes when there is none
    domain: Change | None = None
    general: Change | None = None
    benchmarks: dict[str, Change] = field(default_factory=dict)
    bases: dict[str, Changes] = field(default_factory=dict)  # by each base model's description, its own first


def judge(incumbent: Path, challenger: Path, rule: Promote, bases: Mapping[str, Path] | None = None) -> Verdict:
    """Compare folders of per-image predictions. The limits on losses also hold against each of the `bases`."""
    try:
        old, new = draw_folder(incumbent), draw_folder(challenger)
        require_same_benchmarks(old, new)
    except UserError as error:
        return Verdict([f"{error}, or add --evaluate-champion"])
    changes = _changes(old, new, rule)

    reasons = []
    if (domain := changes["domain"]) is None:
        reasons.append("no domain benchmark was evaluated; add one to the evaluate settings")
    elif not domain["low"] > rule.min_domain_gain:
        reasons.append(
            f"the gain on the domain may be as low as {domain['low']:+.2f} points, "
            f"and must be above {rule.min_domain_gain:g} (promote.min_domain_gain)"
        )
    if rule.max_general_loss is not None and changes["general"] is None:
        reasons.append(
            "no general benchmark was evaluated, so forgetting is unknown; "
            "add one to the evaluate settings, or set promote.max_general_loss=null"
        )
    reasons += _losses(changes, new, rule)
    since = {base: _changes(draw_folder(folder), new, rule) for base, folder in (bases or {}).items()}
    for base, changes_since in since.items():
        reasons += [f"against {base}, {loss}" for loss in _losses(changes_since, new, rule)]
    return Verdict(reasons, **changes, bases=since)


def figures(verdict: Verdict, rule: Promote) -> list[str]:
    """A line for each mean and each benchmark, the worst benchmark first."""
    base = next(iter(verdict.bases.values()), Changes(domain=None, general=None, benchmarks={}))
    rows = [("domain", verdict.domain, base["domain"]), ("general", verdict.general, base["general"])]
    worst_first = sorted(verdict.benchmarks.items(), key=lambda entry: entry[1]["change"])
    rows += [(f"  {name}", change, base["benchmarks"].get(name)) for name, change in worst_first]
    lines = []
    for label, change, since_base in rows:
        if change:
            spread = f"{rule.confidence * 100:g}% interval {change['low']:+.2f} to {change['high']:+.2f}"
            total = f"; {since_base['change']:+.2f} against the base model" if since_base else ""
            lines.append(f"{label}: {change['change']:+.2f} points ({spread}){total}")
    return lines


def limits(rule: Promote) -> list[str]:
    """The rule in words, for whoever approves."""

    def at_most(limit: float | None) -> str:
        return "any number of points" if limit is None else f"at most {limit:g} points"

    one = at_most(rule.max_benchmark_loss)
    if (general := at_most(rule.loss_limit("general"))) != one:
        one += f", a general one {general}"
    return [
        f"the domain must gain more than {rule.min_domain_gain:g} points (promote.min_domain_gain)",
        f"the general mean may lose {at_most(rule.max_general_loss)} (promote.max_general_loss)",
        f"a single benchmark may clearly lose {one} (promote.max_benchmark_loss)",
        f"a mean counts with the worse end of its {rule.confidence * 100:g}% interval (promote.confidence)",
    ]


def _changes(old: Drawn, new: Drawn, rule: Promote) -> Changes:
    """On the benchmarks that both models met."""
    gains = {measure: new[measure] - old[measure] for measure in new if measure in old}

    def change(*draws: np.ndarray) -> Change:
        gain = interval(draws, rule.confidence)
        return Change(change=gain["value"], low=gain["low"], high=gain["high"])

    def mean(kind: str) -> Change | None:
        """Classification decides; retrieval does where it is all there is."""
        of_kind = {measure: gain for measure, gain in gains.items() if measure.kind == kind}
        members = [gain for measure, gain in of_kind.items() if measure.mean == kind] or list(of_kind.values())
        return change(*members) if members else None

    benchmarks = {measure.name: change(gain) for measure, gain in gains.items()}
    return Changes(domain=mean("domain"), general=mean("general"), benchmarks=benchmarks)


def _losses(changes: Changes, drawn: Drawn, rule: Promote) -> list[str]:
    reasons, general = [], changes["general"]
    if general and rule.max_general_loss is not None and not -general["low"] <= rule.max_general_loss:
        reasons.append(
            f"the loss of general accuracy may be as high as {-general['low']:.2f} points, "
            f"and the limit is {rule.max_general_loss:g} (promote.max_general_loss)"
        )
    for measure in drawn:
        change, limit = changes["benchmarks"].get(measure.name), rule.loss_limit(measure.kind)
        # Only a clear loss counts. One small benchmark's interval is wide, and its far end would refuse every model.
        if change and limit is not None and round(-change["change"], 6) > limit and change["high"] < 0:
            reasons.append(
                f"{measure.name} loses {-change['change']:.2f} points, "
                f"and the limit is {limit:g} (promote.max_benchmark_loss)"
            )
    return reasons
