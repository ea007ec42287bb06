"""The pool, the subset and the target on the plane that shows the most of their images' variance."""

from dataclasses import dataclass

import torch
from torch import Tensor

from clipsieve.report.charts import Axis, Chart
from clipsieve.report.sample import Samples

MOST_DOTS = {"pool": 2000, "target": 500, "subset": 500}  # the last lies on top


@dataclass(frozen=True)
class Map:
    chart: Chart
    variance: float  # the share that the plane shows


def draw_map(samples: Samples) -> Map:
    present = samples.present
    shown = {series: present[series].image[:most] for series, most in MOST_DOTS.items() if series in present}
    points, variance = principal_plane(torch.cat(list(shown.values())))
    x, y = (Axis.around(side.numpy(), ticks=0) for side in points.T)
    chart = Chart("Images on their first two principal components", x, y, width=500, height=400)
    for series, part in zip(shown, points.split([len(images) for images in shown.values()]), strict=True):
        chart.dots(part[:, 0].numpy(), part[:, 1].numpy(), series)
    return Map(chart, variance)


def principal_plane(vectors_ND: Tensor) -> tuple[Tensor, float]:
    centred_ND = vectors_ND - vectors_ND.mean(0)
    variances_D, directions_DD = torch.linalg.eigh(centred_ND.T @ centred_ND)
    share = variances_D[-2:].sum() / variances_D.sum().clamp_min(1e-12)
    return centred_ND @ directions_DD[:, [-1, -2]], float(share)
