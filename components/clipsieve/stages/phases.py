"""For `train`: the pairs that the earlier stages offer, and the phases that learn from them."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.features.stored import Features
from clipsieve.features.subsets import read_subset
from clipsieve.models.split import load_split
from clipsieve.readers.pool import open_pool
from clipsieve.settings.inputs import Source
from clipsieve.stages.anchors import anchors_of, near_and_far
from clipsieve.stages.train import has_generated_images, image_shards
from clipsieve.synthesis.output import FILE, read_pairs
from clipsieve.training.phase import Phase
from clipsieve.training.process_group import ProcessGroup
from clipsieve.training.scopes import phase_settings, scope_named
from clipsieve.training.sources import Sources, choose_sources, for_backbone, pool_parts

if TYPE_CHECKING:
    from clipsieve.stages.job import Job


def phases_of(job: "Job", group: ProcessGroup, scratch: Path, validate: bool = True) -> list[Phase]:
    """Without `validate`, no pair is held out, and the checkpoints are kept apart from those of a fit with it."""
    train, base = job.train, job.train.base_model(job.settings)
    scratch = scratch if validate else scratch / "all"
    scope = scope_named(train.scope)
    in_reach, far = near_and_far(job) if scope.holds_text_head or train.data == "reach" else (None, None)
    sources = sources_of(job, in_reach, far if scope.holds_text_head else None, validate)
    whole = Phase(
        sources=sources,
        settings=train,
        seed=job.settings.seed,
        model=load_split(job.model_folder(base)),
        logit_scale=base.logit_scale,
        identity_heads=job.identity_heads,
        long_captions=job.settings.embed.long_captions,
        group=group,
        scratch=scratch,
        anchors=anchors_of(job, far, sources) if scope.holds_text_head else None,
    )
    if not scope.after_heads:
        return [whole]
    first = replace(whole, settings=phase_settings(train)[0], group=ProcessGroup(), scratch=scratch / "head")
    return [first, replace(whole, sources=for_backbone(sources), after=first)]


def sources_of(
    job: "Job", in_reach: Features | None = None, far: Features | None = None, validate: bool = True
) -> Sources:
    """The pairs to train and to validate on."""
    folders = {stage: job.artifact(stage).path for stage in ("select", "synthesize") if stage in job.needs("train")}
    subset = read_subset(folders["select"]) if "select" in folders else None
    prototypes = generated = None
    if has_generated_images(job):
        prototypes = read_pairs(folders["synthesize"], ["members"])
        generated = open_pool(Source(path=str(folders["synthesize"] / FILE)), "synthetic")
    elif "synthesize" in folders:
        prototypes = read_pairs(folders["synthesize"], ["uid"])
    clean = {role: job.clean_features(role) for role in job.roles}
    shards = {role: image_shards(job, role) for role in job.roles}
    from_pool, members = pool_parts(job.features("pool"), shards["pool"], subset, prototypes, generated)
    train = job.train if validate else job.train.model_copy(update={"mix": 1})
    return choose_sources(train, clean, shards, from_pool, members, in_reach, far)
