"""score: one pass over the stored features gives every pair its scores."""

import os
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clipsieve.data.batches import contrastive_batches
from clipsieve.data.directions import TargetSketch
from clipsieve.data.features import Features, load_heads
from clipsieve.hardware import best_device
from clipsieve.methods.chips import chips_scores
from clipsieve.pipeline.job import Job
from clipsieve.pipeline.store import Artifact, Summary, key_of
from clipsieve.progress import progress

PAIRS_PER_BLOCK = 65536  # the unit of parallelism and retry
QUANTILES = {"min": 0, "p05": 0.05, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95, "max": 1}


def run_part(job: Job, part: int, parts: int) -> None:
    _score_blocks(job, part, parts)


def run(job: Job, out: Path) -> Summary:
    files = [block.path / "scores.parquet" for block in _score_blocks(job, 0, 1)]
    for number, file in enumerate(files):
        os.link(file, out / f"{number:05}.parquet")
    names = [name for name in pq.read_schema(files[0]).names if name != "uid"]
    summary: Summary = {"headline": ", ".join(names)}
    for name in names:
        values = pq.read_table(files, columns=[name])[name].to_numpy()
        summary[name] = dict(zip(QUANTILES, np.quantile(values, list(QUANTILES.values())).tolist(), strict=True))
    return summary


def _score_blocks(job: Job, part: int, parts: int) -> list[Artifact]:
    device, pool = best_device(), Features(job, "pool")
    heads = load_heads(job).to(device)
    sketch = TargetSketch.load(job.artifact("sketch").path, heads, device) if job.is_on("sketch") else None

    def write(block: list[np.ndarray], out: Path) -> None:
        columns = defaultdict(list)
        for batch in contrastive_batches(pool, block, heads):
            scores = {"clip_score": batch.C.diagonal().clone()}
            if sketch:
                means = sketch.image_mean, sketch.text_mean
                scores |= chips_scores(batch, sketch.directions["chips"], *means, job.settings.score.beta)
            for name, values in scores.items():
                columns[name].append(values.cpu().numpy())
            advance(len(batch))
        uids = pool.uids.take(np.concatenate(block)).cast(pa.string())
        table = pa.table({"uid": uids} | {name: np.concatenate(values) for name, values in columns.items()})
        pq.write_table(table, out / "scores.parquet")

    batches = pool.batch_rows(job.settings.sketch.batch_size, job.settings.seed)
    step = max(1, PAIRS_PER_BLOCK // len(batches[0]))
    with progress("score", len(pool) // parts, "pairs") as advance:
        return [
            job.store.make(
                "score_block", key_of(job.key("score"), start), partial(write, batches[start : start + step])
            )
            for start in range(0, len(batches), step)[part::parts]
        ]
