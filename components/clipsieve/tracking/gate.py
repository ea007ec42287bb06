"""The rule that a model must meet to become champion."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from clipsieve.benchmarks.bootstrap import Comparison, compare_predictions
from clipsieve.errors import UserError
from clipsieve.pipeline.config.promote import Promote


class Change(TypedDict):
    """In points, with its paired bootstrap interval."""

    change: float
    low: float
    high: float


@dataclass(frozen=True)
class Verdict:
    reasons: list[str]  # for refusing; a model passes when there is none
    domain: Change | None = None
    general: Change | None = None


def judge(incumbent: Path, challenger: Path, rule: Promote) -> Verdict:
    """Compare two folders of per-image predictions."""
    try:
        comparisons = compare_predictions(incumbent, challenger, rule.confidence)
    except UserError as error:
        return Verdict([f"{error}, or add --evaluate-champion"])
    domain, general = (_change(comparisons, kind) for kind in ("domain", "general"))

    reasons = []
    if domain is None:
        reasons.append("no domain benchmark was evaluated; add one to the evaluate settings")
    elif not domain["low"] > rule.min_domain_gain:
        reasons.append(
            f"the gain on the domain may be as low as {domain['low']:+.2f} points, "
            f"and must be above {rule.min_domain_gain:g} (promote.min_domain_gain)"
        )
    if rule.max_general_loss is not None:
        if general is None:
            reasons.append(
                "no general benchmark was evaluated, so forgetting is unknown; "
                "add one to the evaluate settings, or set promote.max_general_loss=null"
            )
        elif not -general["low"] <= rule.max_general_loss:
            reasons.append(
                f"the loss of general accuracy may be as high as {-general['low']:.2f} points, "
                f"and the limit is {rule.max_general_loss:g} (promote.max_general_loss)"
            )
    return Verdict(reasons, domain, general)


def _change(comparisons: dict[str, Comparison], kind: str) -> Change | None:
    """Classification decides; retrieval does where it is all there is."""
    comparison = comparisons.get(kind) or comparisons.get(f"{kind}_retrieval")
    if comparison is None:
        return None
    return Change(change=comparison.gain["value"], low=comparison.gain["low"], high=comparison.gain["high"])
