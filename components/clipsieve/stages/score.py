"""score: every readable pair gets its scores, whether or not hygiene has dropped it."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.errors import UserError
from clipsieve.progress import progress
from clipsieve.selection.scorers import needed_scorers
from clipsieve.stages.definition import Definition
from clipsieve.stages.model import embed_prompt
from clipsieve.stages.select import NO_TARGET, check_target
from clipsieve.store.artifacts import Summary, key_of

if TYPE_CHECKING:
    import pyarrow as pa

    from clipsieve.stages.job import Job

PAIRS_PER_BLOCK = 32768  # the unit of parallelism and retry, and negCLIPLoss's published batch


def unneeded(job: "Job") -> set[str]:
    scorers = needed_scorers(job.settings.score, job.settings.select).values()
    return set() if any(scorer.reads_target for scorer in scorers) else {"hygiene"}


def check(job: "Job") -> None:
    for name, scorer in needed_scorers(job.settings.score, job.settings.select).items():
        if (scorer.sketch or scorer.reads_target) and not job.has_domain:
            check_target(job)  # names the selector, which the user chose, before a score that came with it
            raise UserError(f"{name} {NO_TARGET}")
        if scorer.reads_prompt:
            if not job.settings.select.prompt:
                raise UserError("select.prompt is not set; describe the domain, as in select.prompt='a photo of food'")
            job.model_folder()


def key(job: "Job") -> object:
    settings, used = job.settings, {}
    for name, scorer in needed_scorers(settings.score, settings.select).items():
        used[name] = [getattr(settings.score, setting) for setting in scorer.settings]
        if scorer.reads_prompt:
            used[name] += [settings.select.prompt, job.model_identity(), settings.embed.rounding]
    return used, settings.sketch.batch_size, settings.seed  # blocks are whole batches, whatever the scores


def run(job: "Job", out: Path) -> Summary:
    from clipsieve.selection.scores import gather_scores

    headline = ", ".join(needed_scorers(job.settings.score, job.settings.select))
    return {"headline": headline, **gather_scores(run_part(job, 0, 1), out)}


def run_part(job: "Job", part: int, parts: int) -> list[Path]:
    """Score the blocks of this share, and give the file of each."""
    import numpy as np

    from clipsieve.selection.scores import Block, References

    settings, pool = job.settings, job.features("pool")
    references = References(
        pool,
        settings.score,
        sketch_folder=lambda: job.artifact("sketch").path,
        clean_target=job.domain,
        embed_prompt=lambda: embed_prompt(job, str(settings.select.prompt)),
    )

    def write(numbers: np.ndarray, uids: "pa.Array", out: Path) -> None:
        block = Block(references, [batches[number] for number in numbers])
        block.write_scores(needed_scorers(settings.score, settings.select), uids, out / "scores.parquet")
        advance(len(block.rows))

    batches, files = pool.batch_rows(settings.sketch.batch_size, settings.seed), []
    blocks = np.array_split(np.arange(len(batches)), min(len(batches), -(-len(pool) // PAIRS_PER_BLOCK)))
    mine = blocks[part::parts]
    uids = pool.uids_in_turn(np.concatenate([batches[number] for number in numbers]) for numbers in mine)
    with progress("score", len(pool) // parts, "pairs") as advance:
        for numbers, its_uids in zip(mine, uids, strict=True):
            block_key = key_of(job.key("score"), int(numbers[0]))
            block = job.store.make("score_block", block_key, partial(write, numbers, its_uids))
            files.append(block.path / "scores.parquet")
    return files


DEFINITION = Definition(
    unneeded=unneeded, check=check, key=key, run=run, run_part=run_part, pieces=lambda job: len(job.shards("pool"))
)
