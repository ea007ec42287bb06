"""How well the subset's images cover the target's, beside a random subset of the same size."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clipsieve.methods.kmeans import fit_centres, nearest_centre
from clipsieve.report.cards import PAIRS_PER_ROW, Card, cards
from clipsieve.report.charts import Axis, Chart
from clipsieve.report.sample import ReportedRun, Sample, Samples

MOST_TARGET = 1000
MOST_GROUPS, PAIRS_PER_GROUP = 8, 10
OUTLYING_SHARE = 0.05  # of the target; an image that is further from it than these belongs to no group


@dataclass(frozen=True)
class Coverage:
    chart: Chart
    compared: int  # pairs on each side
    medians: dict[str, float]
    groups: list[dict[str, Any]]  # each one's `shares`, and a `typical` card unless its images are unlike the target
    least_covered: list[Card]
    examined: int  # pairs of the target

    def without_examples(self) -> "Coverage":
        groups = [
            {"typical": group["typical"] and Card("", f"Cluster {number}", None), "shares": group["shares"]}
            for number, group in enumerate(self.groups, 1)
        ]
        return replace(self, groups=groups, least_covered=[])


def measure_coverage(run: ReportedRun, samples: Samples) -> Coverage | None:
    if samples.target is None:
        return None
    target, count = samples.target.image[:MOST_TARGET], len(samples.subset)
    sides = {"pool": samples.pool.image[:count], "subset": samples.subset.image}
    nearest = {series: nearest_cosines(target, image) for series, image in sides.items()}

    x = Axis.around(np.concatenate(list(nearest.values())), "cosine to the nearest chosen image")
    chart = Chart("Target images with a neighbour at least this close", x, Axis(0, 100, unit="%"), height=400)
    levels = np.linspace(0, 100, 101)
    for series, cosines in nearest.items():
        chart.line(np.percentile(cosines, levels), 100 - levels, series)

    worst = np.argsort(nearest["subset"])[:PAIRS_PER_ROW]
    notes = [f"nearest {cosine:.2f}" for cosine in nearest["subset"][worst]]
    medians = {series: float(np.median(cosines)) for series, cosines in nearest.items()}
    least_covered = cards(run, samples.target.features, samples.target.rows[worst], notes)
    return Coverage(chart, count, medians, _groups(run, samples, samples.target), least_covered, len(target))


def _groups(run: ReportedRun, samples: Samples, sample: Sample) -> list[dict[str, Any]]:
    target = sample.image[:MOST_TARGET]
    if len(target) < 2 * PAIRS_PER_GROUP:
        return []
    centres = fit_centres(target, min(MOST_GROUPS, len(target) // PAIRS_PER_GROUP))
    group_of, outside = nearest_centre(target, centres), len(centres)
    reach = (target @ target.T).fill_diagonal_(-1).amax(1).quantile(OUTLYING_SHARE)

    members = {"target": group_of}
    for series, side in (("subset", samples.subset), ("pool", samples.pool)):
        cosines, neighbours = (side.image @ target.T).max(1)
        members[series] = torch.where(cosines >= reach, group_of[neighbours], outside)
    shares = {series: labels.bincount(minlength=outside + 1) / len(labels) for series, labels in members.items()}

    typical = cards(run, sample.features, sample.rows[nearest_centre(centres, target).numpy()])
    groups: list[dict[str, Any]] = [
        {"typical": card, "shares": {series: float(share[number]) for series, share in shares.items()}}
        for number, card in enumerate([*typical, None])
    ]
    return sorted(groups, key=lambda group: -group["shares"]["target"])


def nearest_cosines(queries: Tensor, vectors: Tensor) -> np.ndarray:
    return torch.cat([(block @ vectors.T).amax(1) for block in queries.split(1024)]).numpy()
