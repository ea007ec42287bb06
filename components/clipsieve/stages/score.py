"""score: every readable pair gets its scores, whether or not hygiene has dropped it."""

import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clipsieve.errors import UserError
from clipsieve.progress import progress
from clipsieve.selection.scores import SCORES, Block, References
from clipsieve.settings.select import NO_TARGET
from clipsieve.settings.sketch import GRADIENT_SCORES
from clipsieve.stages.definition import Definition
from clipsieve.store.artifacts import Artifact, Summary, key_of

if TYPE_CHECKING:
    from clipsieve.stages.job import Job

PAIRS_PER_BLOCK = 32768  # the unit of parallelism and retry, and negCLIPLoss's published batch
QUANTILES = {"min": 0, "p05": 0.05, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95, "max": 1}


def unneeded(job: "Job") -> set[str]:
    return set() if "normsim" in job.settings.score.needed(job.settings) else {"hygiene"}


def check(job: "Job") -> None:
    needed, method = job.settings.score.needed(job.settings), job.settings.select.method
    if "target" not in job.roles and (names := [it for it in needed if it in {*GRADIENT_SCORES, "normsim"}]):
        raise UserError(f"{'select.method=coverage' if method == 'coverage' else names[0]} {NO_TARGET}")
    if "prompt" in needed:
        if not job.settings.select.prompt:
            raise UserError("score.methods has prompt, but select.prompt is not set; describe the domain there")
        job.model_folder()


def key(job: "Job") -> object:
    settings, needed = job.settings, job.settings.score.needed(job.settings)
    prompt = (settings.select.prompt, job.model_identity(), settings.embed.precision) if "prompt" in needed else ()
    return job.settings.score.fingerprint() | {"methods": needed}, prompt, settings.sketch.batch_size, settings.seed


def run_part(job: "Job", part: int, parts: int) -> None:
    _score_blocks(job, part, parts)


def run(job: "Job", out: Path) -> Summary:
    files = [block.path / "scores.parquet" for block in _score_blocks(job, 0, 1)]
    for number, file in enumerate(files):
        os.link(file, out / f"{number:05}.parquet")
    summary: Summary = {"headline": ", ".join(job.settings.score.needed(job.settings))}
    for name in pq.read_schema(files[0]).names[1:]:
        values = pq.read_table(files, columns=[name])[name].to_numpy()
        summary[name] = dict(zip(QUANTILES, np.quantile(values, list(QUANTILES.values())).tolist(), strict=True))
    return summary


def _score_blocks(job: "Job", part: int, parts: int) -> list[Artifact]:
    references = References(job)
    pool = references.pool

    def write(numbers: np.ndarray, out: Path) -> None:
        block, columns = Block(references, [batches[it] for it in numbers]), {}
        for method in job.settings.score.needed(job.settings):
            for name, values in SCORES[method](block).items():
                if not values.isfinite().all():
                    raise UserError(f"some {name} scores are not finite; check the features and model.logit_scale")
                columns[name] = values.cpu().numpy()
        uids = pool.uids.take(block.rows).cast(pa.string())
        pq.write_table(pa.table({"uid": uids} | columns), out / "scores.parquet")
        advance(len(block.rows))

    batches = pool.batch_rows(job.settings.sketch.batch_size, job.settings.seed)
    blocks = np.array_split(np.arange(len(batches)), min(len(batches), -(-len(pool) // PAIRS_PER_BLOCK)))
    with progress("score", len(pool) // parts, "pairs") as advance:
        return [
            job.store.make("score_block", key_of(job.key("score"), int(numbers[0])), partial(write, numbers))
            for numbers in blocks[part::parts]
        ]


DEFINITION = Definition(
    unneeded=unneeded, check=check, key=key, run=run, run_part=run_part, pieces=lambda job: len(job.shards("pool"))
)
