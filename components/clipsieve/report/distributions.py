"""How each score is spread over the pool and over the subset."""

import numpy as np

from clipsieve.report.charts import Axis, Chart

MOST_BINS = 40
TAIL = 0.01  # gradient scores have tails so long that they would leave all else in one bin


def score_chart(name: str, pool: np.ndarray, subset: np.ndarray) -> Chart:
    x = Axis.around(np.concatenate([np.quantile(scores, [TAIL, 1 - TAIL]) for scores in (pool, subset)]), ticks=4)
    edges = np.linspace(x.low, x.high, min(MOST_BINS, 4 + int(1.2 * len(subset) ** 0.5)) + 1)
    shares = [np.histogram(scores.astype(float), edges)[0] / len(scores) for scores in (pool, subset)]
    chart = Chart(name, x, Axis(0, max(np.max(shares), 1e-3), ticks=0), width=260, height=130)
    for series, heights in zip(("pool", "subset"), shares, strict=True):
        chart.histogram(edges, heights, series)
    return chart
