"""No stage: the table of pairs of a run, which joins what embed, hygiene, score and select wrote."""

import pyarrow as pa

from clipsieve.readers.origins import Origins
from clipsieve.selection.pair_table import pair_table
from clipsieve.stages.embed import has_learned_screen
from clipsieve.stages.job import Job
from clipsieve.stages.runner import check, run_stage
from clipsieve.store.in_use import in_use


def finish_selection(job: Job) -> None:
    """`embed` must have finished. The stages from there to `select` run if they have not, as after a new decision."""
    check(job, ["embed", "select"])
    if not has_learned_screen(job):  # behind one, a decision may let a pair through that is still to be embedded
        job.artifact("embed")
    if due := [stage for stage in job.plan("select") if not job.find(stage)]:
        check(job, due)
    for stage in due:
        run_stage(job, stage)


def pairs_of(job: Job) -> pa.Table:
    finish_selection(job)
    with in_use(job.store.workdir):
        return pair_table(
            job.features("pool"),
            {job.feature_key(shard): shard for shard in job.shards("pool")},
            Origins(job.store),
            hygiene=job.hygiene_folder(),
            score=job.artifact("score").path,
            select=job.artifact("select").path,
            decided=job.decided("pool"),
        )
