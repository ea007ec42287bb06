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
from clipsieve.settings.inputs import Role
from clipsieve.stages.definition import Definition
from clipsieve.stages.model import require_same_space
from clipsieve.store.artifacts import Summary
from clipsieve.training.recipe import RecipeRule
from clipsieve.training.scopes import needs_images, pairs_are_cheap, phase_settings, roles_without_images, scope_named

if TYPE_CHECKING:
    from clipsieve.stages.job import Job
    from clipsieve.training.process_group import ProcessGroup

STAGES_FOR_DATA = {
    "reach": {"select", "synthesize"},
    "subset": {"select", "synthesize"},
    "real": {"select"},
    "synthetic": {"synthesize"},
}


def unneeded(job: "Job") -> set[str]:
    return {"select", "synthesize"} - STAGES_FOR_DATA.get(job.train.data or "", set())


def check(job: "Job") -> None:
    train = job.train
    if (train.data == "reach" and not job.has_domain) or (train.data == "target" and "target" not in job.roles):
        raise UserError(f"train.data is {train.data}, but there is no target; set target.path")
    if train.data == "synthetic" and not job.is_on("synthesize"):
        raise UserError("train.data is synthetic, but none are made; set synthesize.pairs")
    if needs_images(train) and (lacking := roles_without_images(job.settings)):
        cause = "train.model.name" if train.model.name else f"train.scope={train.scope}"
        other_way = "unset train.model.name" if train.model.name else "set train.scope=heads"
        raise UserError(
            f"{cause} needs images, but the {lacking[0]} is stored embeddings; "
            f"{other_way}, or name its images in train.{lacking[0]}_images"
        )
    for role in job.roles:
        image_shards(job, role)  # refuses a wrong path
    if train.model.name:
        try:
            job.model_folder(train.base_model(job.settings))
        except UserError as error:
            raise UserError(str(error).replace(" model.", " train.model.")) from None


def key(job: "Job") -> object:
    train, base = job.train, job.train.base_model(job.settings)
    has_target, generated = "target" in job.roles, has_generated_images(job)
    scope = scope_named(train.scope)
    images = {role: image_shards(job, role) or () for role in job.roles}
    return {
        "scope": (train.scope, [getattr(train, name) for name in scope.settings]),
        "recipe": [asdict(RecipeRule.for_settings(phase, job.settings.seed)) for phase in phase_settings(train)],
        "model": (job.model_identity(base), base.logit_scale, needs_images(train)),
        "data": (train.data, has_target and train.trains_on("target"), generated),
        "images": {role: sorted(shard.identity(job.store.digest) for shard in images[role]) for role in images},
        "fp32": train.precision == "fp32" if needs_images(train) or generated else None,
        "anchors": job.settings.embed.rounding if scope.holds_text_head else None,
        "long_captions": job.settings.embed.long_captions,
        "mix": train.mix or (train.max_forgetting, train.validation if job.has_domain else None),
    }


def run(job: "Job", out: Path) -> Summary:
    from clipsieve.training.process_group import ProcessGroup, join_process_group, local_world_size

    train = job.train
    if job.identity_heads and (pairs_are_cheap(train) or not needs_images(train)):  # stored embeddings meet the model
        to_train_another = "name the model to train in train.model.name"
        require_same_space(job, to_train_another if needs_images(train) else "stop at the subset with --until select")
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

    if scope_named(job.train.scope).trains_backbone and not job.find("train"):
        log.setLevel("WARNING")
        announce_device("train")
        with join_process_group() as group, fast_arithmetic():
            _train(job, None, group)


def _train(job: "Job", out: Path | None, group: "ProcessGroup") -> Summary:
    from torch import OutOfMemoryError

    from clipsieve.stages.phases import phases_of
    from clipsieve.training.adapt import adapt

    scratch = job.store.scratch("train", job.key("train"))
    try:
        return adapt(partial(phases_of, job, group, scratch), job.train.base_model(job.settings).name, out)
    except OutOfMemoryError:
        raise UserError(
            "training ran out of GPU memory; lower train.micro_batch_size or set train.activation_checkpointing=true, "
            "neither of which changes the result"
        ) from None


def _train_as_launched_rank(settings: Settings, out: Path, group: "ProcessGroup") -> Summary:
    from clipsieve.stages.job import Job

    return _train(Job(settings), out if group.rank == 0 else None, group)


def image_shards(job: "Job", role: Role) -> list[Shard] | None:
    """The images behind a pool or a target of stored embeddings, if they are named and needed."""
    train, source = job.train, getattr(job.settings, role)
    path = getattr(train, f"{role}_images")
    if not (path and source.embeddings and needs_images(train) and (train.trains_on(role) or train.mix is None)):
        return None
    try:
        return open_pool(source.model_copy(update={"path": path, "embeddings": None}), role, job.settings)
    except UserError as error:
        raise UserError(str(error).replace(f"{role}.path", f"train.{role}_images")) from None


def has_generated_images(job: "Job") -> bool:
    return "synthesize" in job.needs("train") and job.settings.synthesize.decoder != "nearest"


DEFINITION = Definition(revision=7, unneeded=unneeded, check=check, key=key, run=run)
