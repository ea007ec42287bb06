"""Bootstrap intervals for scores, for their means, and for the difference between two models. All in points.

Each benchmark's patients, or else its images, are resampled with a seed made from its identity. So two models always
meet the same resamples, and subtracting their draws gives a paired interval. It covers the choice of test images, not
the luck of training.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from clipsieve.errors import UserError
from clipsieve.evaluation.metrics import METRICS
from clipsieve.evaluation.predictions import Predictions, read_predictions

RESAMPLES = 1000
WEIGHTS_PER_BLOCK = 2**22


class Interval(TypedDict):
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Comparison:
    benchmarks: list[str]
    first: Interval
    second: Interval
    gain: Interval  # second − first


class Measure(NamedTuple):
    """A benchmark as a model met it. Two models' draws can be subtracted only where this is the same."""

    name: str
    identity: str
    kind: str
    mean: str


Drawn = dict[Measure, np.ndarray]


def draws(predictions: Predictions, resamples: int = RESAMPLES) -> np.ndarray:
    """The main metric: first on the images as they are, then on each resample."""
    rows, metric = predictions.rows, METRICS[predictions.task][predictions.metric]
    random = np.random.default_rng(int(predictions.identity, 16))
    values, block = [metric(rows, np.ones((1, len(rows))))], max(1, WEIGHTS_PER_BLOCK // len(rows))
    if np.isnan(values[0]).any():
        raise UserError(f"{predictions.name} has too few examples for {predictions.metric}; add some, or leave it out")
    # One patient's images are alike, so they are drawn together. Drawn apart, they would narrow the interval.
    units = np.arange(len(rows)) if predictions.patients is None else predictions.patients
    count = units.max() + 1
    for start in range(0, resamples, block):
        drawn = (random.integers(count, size=count) for _ in range(min(block, resamples - start)))
        values.append(metric(rows, np.array([np.bincount(picks, minlength=count)[units] for picks in drawn], float)))
    return 100 * np.concatenate(values)


def interval(benchmark_draws: Sequence[np.ndarray], confidence: float = 0.95) -> Interval:
    """The percentile interval of the mean over benchmarks."""
    means = np.mean(benchmark_draws, axis=0)
    low, high = np.nanquantile(means[1:], [(1 - confidence) / 2, (1 + confidence) / 2])
    return Interval(value=float(means[0]), low=float(low), high=float(high))


def draw_folder(folder: Path, resamples: int = RESAMPLES) -> Drawn:
    """The draws of one model's stored predictions."""
    return {
        Measure(name, predictions.identity, predictions.kind, predictions.mean): draws(predictions, resamples)
        for name, predictions in read_predictions(folder).items()
    }


def require_same_benchmarks(first: Drawn, second: Drawn) -> None:
    if differing := sorted({measure.name for measure in first.keys() ^ second.keys()}):
        raise UserError(
            f"the two models were not measured on the same benchmarks ({', '.join(differing)} differ); "
            "evaluate both with the same evaluate settings"
        )


def compare_predictions(
    first: Path, second: Path, confidence: float = 0.95, resamples: int = RESAMPLES
) -> dict[str, Comparison]:
    """Two folders of predictions, compared on each mean that they have, such as `domain` and `general`."""
    old, new = draw_folder(first, resamples), draw_folder(second, resamples)
    require_same_benchmarks(old, new)
    comparisons = {}
    for mean in sorted({measure.mean for measure in old}):
        members = [measure for measure in old if measure.mean == mean]
        before, after = ([side[measure] for measure in members] for side in (old, new))
        intervals = (interval(drawn, confidence) for drawn in (before, after, list(np.subtract(after, before))))
        comparisons[mean] = Comparison([measure.name for measure in members], *intervals)
    return comparisons
