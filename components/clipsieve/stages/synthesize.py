"""synthesize: distil the pool into a few hundred prototype pairs."""

from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from clipsieve.errors import UserError
from clipsieve.stages.definition import Definition
from clipsieve.stages.model import lazy_encoder
from clipsieve.store.artifacts import Summary
from clipsieve.synthesis.decoders import DECODERS

if TYPE_CHECKING:
    from clipsieve.features.stored import Features
    from clipsieve.stages.job import Job
    from clipsieve.synthesis.distil import Distilled


def is_on(job: "Job") -> bool:
    return job.settings.synthesize.pairs > 0


def unneeded(job: "Job") -> set[str]:
    return set() if is_on(job) and job.settings.synthesize.source == "subset" else {"select"}


def check(job: "Job") -> None:
    settings, available = job.settings.synthesize, 0
    DECODERS[settings.decoder].check(settings, job.settings.pool)
    for shard in job.shards("pool"):
        available += shard.count()
        if available >= settings.pairs:
            return
    raise UserError(
        f"synthesize.pairs is {settings.pairs:,}, but the pool has no more than {available:,} pairs; "
        "lower it, or use a larger pool"
    )


def key(job: "Job") -> object:
    if not is_on(job):
        return None  # a decoder's key may download its weights
    settings = job.settings.synthesize
    decoding = DECODERS[settings.decoder].key(settings, job.store)
    return settings.pairs, settings.source, settings.drop, job.settings.seed, settings.decoder, decoding


def pieces(job: "Job") -> int:
    settings = job.settings.synthesize
    return settings.pairs if DECODERS[settings.decoder].draw_ahead else 0


def run_part(job: "Job", part: int, parts: int) -> None:
    settings, distilled = job.settings.synthesize, _distil(job)  # the first pod clusters, and the others wait for it
    if draw_ahead := DECODERS[settings.decoder].draw_ahead:
        resolve_name(draw_ahead)(distilled, range(part, settings.pairs, parts))


def run(job: "Job", out: Path) -> Summary:
    from clipsieve.synthesis.decoded import write_decoded

    distilled, decode = _distil(job), resolve_name(DECODERS[job.settings.synthesize.decoder].decode)
    return write_decoded(out, distilled, decode(distilled))


def source_features(job: "Job") -> "Features":
    """The pairs to distil."""
    from clipsieve.selection.pair_table import subset_rows

    if job.settings.synthesize.source == "pool":
        return job.clean_features("pool")
    return job.features("pool").only(subset_rows(job.artifact("select").path))


def _distil(job: "Job") -> "Distilled":
    from clipsieve.synthesis.distil import Distilled, distil

    source, inputs = source_features(job), {stage: job.artifact(stage).content for stage in job.reads("synthesize")}
    settings, store = job.settings.synthesize, job.store
    prototypes, left_out = distil(source, [inputs, *job.decisions_key()], settings, store)
    return Distilled(prototypes, left_out, source, job.features("pool"), lazy_encoder(job), settings, store)


DEFINITION = Definition(
    revision=2,
    is_on=is_on,
    unneeded=unneeded,
    unread=lambda job: {"hygiene"} if job.settings.synthesize.source == "subset" else (),
    check=check,
    key=key,
    pieces=pieces,
    run_part=run_part,
    run=run,
)
