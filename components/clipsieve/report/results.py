"""What training changed: the benchmarks before and after, and the loss on the way."""

import json
from typing import Any

import numpy as np
import pyarrow.csv

from clipsieve.report.charts import Axis, Chart
from clipsieve.store.artifacts import Artifact

MEANS = {
    "domain": "Domain",
    "domain_retrieval": "Domain retrieval",
    "general": "General",
    "general_retrieval": "General retrieval",
}
MOST_POINTS = 200


def benchmark_results(evaluation: Artifact) -> dict[str, Any]:
    """The evaluate stage's `metrics.json`, with each mean's label, in the page's order."""
    results: dict[str, Any] = json.loads((evaluation.path / "metrics.json").read_bytes())
    means = [results["means"][name] | {"label": label} for name, label in MEANS.items() if name in results["means"]]
    return results | {"means": means}


def loss_chart(trained: Artifact) -> Chart:
    curves = pyarrow.csv.read_csv(trained.path / "log" / "curves.csv")
    steps, loss = (_thinned(curves[name].to_numpy()) for name in ("step", "loss"))
    x, y = Axis(0, max(1, trained.summary["steps"]), "step"), Axis(0, 1.05 * float(loss.max()) or 1, ticks=4)
    chart = Chart("Training loss", x, y, height=200)
    chart.line(steps, loss, "subset")
    return chart


def _thinned(values: np.ndarray) -> np.ndarray:
    return np.array([part.mean() for part in np.array_split(values, min(MOST_POINTS, len(values)))])
