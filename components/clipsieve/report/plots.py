"""The page's plain charts: a map of the images, the spread of each score, and what training changed."""

import json
from typing import Any

import numpy as np
import pyarrow.csv
import torch
from torch import Tensor

from clipsieve.report.charts import Axis, Chart
from clipsieve.report.sample import Samples
from clipsieve.store.artifacts import Artifact

MOST_DOTS = {"pool": 2000, "target": 500, "subset": 500}  # the last lies on top
MOST_BINS = 40
TAIL = 0.01  # gradient scores have tails so long that they would leave all else in one bin
MEANS = {
    "domain": "Domain",
    "domain_retrieval": "Domain retrieval",
    "general": "General",
    "general_retrieval": "General retrieval",
}
MOST_POINTS = 200


def draw_map(samples: Samples) -> dict[str, object]:
    """The chart, and the share of the variance that its plane shows."""
    present = samples.present
    shown = {series: present[series].image[:most] for series, most in MOST_DOTS.items() if series in present}
    points, variance = principal_plane(torch.cat(list(shown.values())))
    x, y = (Axis.around(side.numpy(), ticks=0) for side in points.T)
    chart = Chart("Images on their first two principal components", x, y, width=500, height=400)
    for series, part in zip(shown, points.split([len(images) for images in shown.values()]), strict=True):
        chart.dots(part[:, 0].numpy(), part[:, 1].numpy(), series)
    return {"chart": chart, "variance": variance}


def principal_plane(vectors_ND: Tensor) -> tuple[Tensor, float]:
    centred_ND = vectors_ND - vectors_ND.mean(0)
    variances_D, directions_DD = torch.linalg.eigh(centred_ND.T @ centred_ND)
    share = variances_D[-2:].sum() / variances_D.sum().clamp_min(1e-12)
    return centred_ND @ directions_DD[:, [-1, -2]], float(share)


def score_chart(name: str, pool: np.ndarray, subset: np.ndarray) -> Chart:
    x = Axis.around(np.concatenate([np.quantile(scores, [TAIL, 1 - TAIL]) for scores in (pool, subset)]), ticks=4)
    edges = np.linspace(x.low, x.high, min(MOST_BINS, 4 + int(1.2 * len(subset) ** 0.5)) + 1)
    shares = [np.histogram(scores.astype(float), edges)[0] / len(scores) for scores in (pool, subset)]
    chart = Chart(name, x, Axis(0, max(np.max(shares), 1e-3), ticks=0), width=260, height=130)
    for series, heights in zip(("pool", "subset"), shares, strict=True):
        chart.histogram(edges, heights, series)
    return chart


def benchmark_results(evaluation: Artifact) -> dict[str, Any]:
    """The evaluate stage's `metrics.json`, with each mean's label, in the page's order."""
    results: dict[str, Any] = json.loads((evaluation.path / "metrics.json").read_bytes())
    means = [results["means"][name] | {"label": label} for name, label in MEANS.items() if name in results["means"]]
    return results | {"means": means}


def loss_chart(trained: Artifact) -> Chart:
    curves = pyarrow.csv.read_csv(trained.path / "log" / "curves.csv")
    spans = np.array_split(np.arange(len(curves)), min(MOST_POINTS, len(curves)))
    steps, loss = (np.array([curves[name].take(span).to_numpy().mean() for span in spans]) for name in ("step", "loss"))
    x, y = Axis(0, max(1, trained.summary["steps"]), "step"), Axis(0, 1.05 * float(loss.max()) or 1, ticks=4)
    chart = Chart("Training loss", x, y, height=200)
    chart.line(steps, loss, "adapted")
    return chart
