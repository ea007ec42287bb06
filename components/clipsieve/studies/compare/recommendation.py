"""What to run, given a comparison. It leaves the user's selector only for one that is clearly better."""

from collections.abc import Mapping

import numpy as np

from clipsieve.evaluation.bootstrap import Interval, interval
from clipsieve.studies.compare.output import BASE, CLEAN_POOL

GOOD_ENOUGH = 1.0  # points under a selector's best budget

Row = tuple[str, float | None]  # a method or a baseline, and its fraction


def recommend(draws: Mapping[Row, np.ndarray], usual: str) -> dict[str, object]:
    """`draws` are each row's accuracy, as measured and then on resamples. `usual` is the first method compared."""

    def best_of(methods: set[str]) -> Row:
        return max((row for row in draws if row[0] in methods), key=lambda row: draws[row][0])

    def difference(row: Row, other: Row) -> Interval:
        return interval([draws[row] - draws[other]])

    best = best_of({method for method, fraction in draws if fraction})
    if difference(best, best_of({usual}))["low"] <= 0:
        best = best_of({usual})
    enough = [row for row in draws if row[0] == best[0] and draws[row][0] >= draws[best][0] - GOOD_ENOUGH]
    method, fraction = chosen = min(enough, key=lambda row: row[1] or 0)

    others: dict[str, Row] = {"the base model": (BASE, None), "the whole clean pool": (CLEAN_POOL, None)}
    others |= {"a random subset": ("random", fraction)} if method != "random" and ("random", fraction) in draws else {}
    findings = [_verdict(difference(chosen, other), name) for name, other in others.items()]
    if difference(chosen, (BASE, None))["low"] <= 0:
        findings.append("So this comparison settles little; a larger target would.")
    elif difference(chosen, (CLEAN_POOL, None))["high"] < 0:
        findings.append("So keep the default train.data, under which the text head learns from every pair in reach.")
    text = "\n".join([f"Recommended: -s select.method={method} -s select.fraction={fraction:g}", *findings])
    return {"method": method, "fraction": fraction, "text": text}


def _verdict(change: Interval, other: str) -> str:
    verdict = "better than" if change["low"] > 0 else "worse than" if change["high"] < 0 else "not clearly apart from"
    return "It is {} {}: {value:+.1f} ({low:+.1f} to {high:+.1f}).".format(verdict, other, **change)
