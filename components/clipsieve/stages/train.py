"""train: continue pre-training on the chosen pairs, mix the result with the base model, and export it."""

import os
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.errors import UserError
from clipsieve.progress import log
from clipsieve.readers.pairs import Shard
from clipsieve.readers.pool import open_pool
from clipsieve.settings import Settings
from clipsieve.settings.inputs import Role, Source
from clipsieve.stages.definition import Definition
from clipsieve.stages.model import require_same_space
from clipsieve.store.artifacts import Summary
from clipsieve.training.recipe import RecipeRule
from clipsieve.training.scopes import data_of, needs_images, pairs_are_cheap, scope_named

if TYPE_CHECKING:
    from clipsieve.features.stored import Features
    from clipsieve.stages.job import Job
    from clipsieve.training.phase import Phase
    from clipsieve.training.process_group import ProcessGroup
    from clipsieve.training.sources import Sources

STAGES_FOR_DATA = {
    "reach": {"select", "synthesize"},
    "subset": {"select", "synthesize"},
    "real": {"select"},
    "synthetic": {"synthesize"},
}


def unneeded(job: "Job") -> set[str]:
    return {"select", "synthesize"} - STAGES_FOR_DATA.get(data_of(job.settings.train), set())


def check(job: "Job") -> None:
    train = job.settings.train
    if train.data in ("target", "reach") and "target" not in job.roles:
        raise UserError(f"train.data is {train.data}, but there is no target; set target.path")
    if train.data == "synthetic" and not job.is_on("synthesize"):
        raise UserError("train.data is synthetic, but none are made; set synthesize.pairs")
    for role in job.roles:
        lacks_images = getattr(job.settings, role).embeddings and not _image_shards(job, role)
        if lacks_images and needs_images(train) and train.trains_on(role):
            cause = "train.model.name" if train.model.name else f"train.scope={train.scope}"
            other_way = "unset train.model.name" if train.model.name else "set train.scope=heads"
            raise UserError(
                f"{cause} needs images, but the {role} is stored embeddings; "
                f"{other_way}, or name its images in train.{role}_images"
            )
    if train.model.name:
        try:
            job.model_folder(train.base_model(job.settings))
        except UserError as error:
            raise UserError(str(error).replace(" model.", " train.model.")) from None


def key(job: "Job") -> object:
    train, base = job.settings.train, job.settings.train.base_model(job.settings)
    has_target, generated = "target" in job.roles, _has_generated_images(job)
    images = {role: _image_shards(job, role) or () for role in job.roles}
    return {
        "scope": (train.scope, [getattr(train, name) for name in scope_named(train.scope).settings]),
        "recipe": asdict(RecipeRule.for_settings(train, job.settings.seed)),
        "model": (job.model_identity(base), base.logit_scale, needs_images(train)),
        "data": (data_of(train, has_target), has_target and train.trains_on("target"), generated),
        "images": {role: sorted(shard.identity(job.store.digest) for shard in images[role]) for role in images},
        "fp32": train.precision == "fp32" if needs_images(train) or generated else None,
        "anchors": job.settings.embed.precision == "fp32" if scope_named(train.scope).anchored else None,
        "long_captions": job.settings.embed.long_captions,
        "mix": train.mix or (train.max_forgetting, train.validation if has_target else None),
    }


def run(job: "Job", out: Path) -> Summary:
    from clipsieve.training.process_group import ProcessGroup, join_process_group, local_world_size

    train = job.settings.train
    if _past_heads(job):
        require_same_space(job, "stop at the subset with --until select")
    if not scope_named(train.scope).trains_backbone:  # sending the gradients would take longer than computing them
        return _train(job, out, ProcessGroup())
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:  # under torchrun, whose other ranks `follow`
        with join_process_group() as group:
            return _train(job, out, group)
    if (world_size := local_world_size(train.processes)) > 1:
        from clipsieve.training.launcher import launch

        return launch(partial(_train_as_launched_rank, job.settled_settings(), out), world_size)
    return _train(job, out, ProcessGroup())


def follow(job: "Job") -> None:
    """The work of every rank but the first under torchrun. It writes nothing."""
    from clipsieve.hardware import announce_device, fast_arithmetic
    from clipsieve.training.process_group import join_process_group

    if scope_named(job.settings.train.scope).trains_backbone and not job.find("train"):
        log.setLevel("WARNING")
        announce_device("train")
        with join_process_group() as group, fast_arithmetic():
            _train(job, None, group)


def sources_of(job: "Job", in_reach: "Features | None" = None, validate: bool = True) -> "Sources":
    """The pairs to train and to validate on."""
    from clipsieve.features.subsets import read_subset
    from clipsieve.synthesis.output import FILE, read_pairs
    from clipsieve.training.sources import choose_sources, pool_parts

    folders = {stage: job.artifact(stage).path for stage in ("select", "synthesize") if stage in job.needs("train")}
    subset = read_subset(folders["select"]) if "select" in folders else None
    prototypes = generated = None
    if _has_generated_images(job):
        prototypes = read_pairs(folders["synthesize"], ["members"])
        generated = open_pool(Source(path=str(folders["synthesize"] / FILE)), "synthetic")
    elif "synthesize" in folders:
        prototypes = read_pairs(folders["synthesize"], ["uid"])
    clean = {role: job.clean_features(role) for role in job.roles}
    shards = {role: _image_shards(job, role) for role in job.roles}
    from_pool, members = pool_parts(job.features("pool"), shards["pool"], subset, prototypes, generated)
    train = job.settings.train if validate else job.settings.train.model_copy(update={"mix": 1})
    return choose_sources(train, clean, shards, from_pool, members, in_reach)


def phase_of(job: "Job", group: "ProcessGroup", scratch: Path, validate: bool = True) -> "Phase":
    from clipsieve.stages.anchors import anchors_of, near_and_far
    from clipsieve.training.phase import Phase

    train, model = job.settings.train, job.settings.train.base_model(job.settings)
    folder, scale, past_heads = job.model_folder(model), model.logit_scale, _past_heads(job)
    anchored = scope_named(train.scope).anchored
    in_reach, far = near_and_far(job) if anchored or train.data == "reach" else (None, None)
    sources = sources_of(job, in_reach, validate)
    anchors = anchors_of(job, far, sources) if anchored else None
    seed, long_captions = job.settings.seed, job.settings.embed.long_captions
    return Phase(sources, train, seed, folder, scale, past_heads, group, scratch, anchors, long_captions)


def _train(job: "Job", out: Path | None, group: "ProcessGroup") -> Summary:
    from torch import OutOfMemoryError

    from clipsieve.training.adapt import adapt

    train, scratch = job.settings.train, job.store.scratch("train", job.key("train"))

    def on_all_pairs() -> "Phase":
        (scratch / "all").mkdir(exist_ok=True)
        return phase_of(job, group, scratch / "all", validate=False)

    refits = pairs_are_cheap(train) and (train.trains_on("target") or data_of(train) == "reach")
    try:
        name = train.base_model(job.settings).name
        return adapt(phase_of(job, group, scratch), name, out, on_all_pairs if refits else None)
    except OutOfMemoryError:
        raise UserError(
            "training ran out of GPU memory; lower train.micro_batch_size or set train.activation_checkpointing=true, "
            "neither of which changes the result"
        ) from None


def _train_as_launched_rank(settings: Settings, out: Path, group: "ProcessGroup") -> Summary:
    from clipsieve.stages.job import Job

    return _train(Job(settings), out if group.rank == 0 else None, group)


def _image_shards(job: "Job", role: Role) -> list[Shard] | None:
    """The images behind a pool or a target of stored embeddings, if they are named and needed."""
    train, source = job.settings.train, getattr(job.settings, role)
    path = getattr(train, f"{role}_images")
    if not (path and source.embeddings and needs_images(train) and (train.trains_on(role) or train.mix is None)):
        return None
    try:
        return open_pool(source.model_copy(update={"path": path, "embeddings": None}), role, job.settings)
    except UserError as error:
        raise UserError(str(error).replace(f"{role}.path", f"train.{role}_images")) from None


def _has_generated_images(job: "Job") -> bool:
    return "synthesize" in job.needs("train") and job.settings.synthesize.decoder != "nearest"


def _past_heads(job: "Job") -> bool:
    return job.identity_heads and not needs_images(job.settings.train)


DEFINITION = Definition(revision=3, unneeded=unneeded, check=check, key=key, run=run)
