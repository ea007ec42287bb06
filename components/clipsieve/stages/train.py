"""train: continue pre-training on the chosen pairs, mix the result with the base model, and export it."""

import csv
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import save_file

from clipsieve.errors import UserError
from clipsieve.hardware import announce_device
from clipsieve.models.card import write_card
from clipsieve.models.split import save_joined
from clipsieve.progress import log
from clipsieve.readers.pairs import Shard
from clipsieve.settings.source import Role
from clipsieve.stages.definition import Definition
from clipsieve.store.artifacts import Summary
from clipsieve.training.checkpoints import Checkpoints
from clipsieve.training.heads import followed_by
from clipsieve.training.interpolation import Scores, choose_mix, set_mix, trade_off
from clipsieve.training.loop import History, fit, require_finite
from clipsieve.training.setup import Setup, set_up
from clipsieve.training.team import Team, launched_team, local_team

if TYPE_CHECKING:
    from clipsieve.stages.job import Job


@dataclass(frozen=True)
class Outcome:
    history: History
    loss_after: float  # on the first batch, before mixing
    trade_off: list[Scores]
    mix: float


def image_shards(job: "Job", role: Role) -> "list[Shard] | None":
    """The images behind a pool or a target of stored embeddings, if they are named and needed."""
    from clipsieve.readers.pool import open_pool

    source, path = getattr(job.settings, role), getattr(job.settings.train, f"{role}_images")
    if not (job.settings.train.needs_images and source.embeddings and path):
        return None
    try:
        return open_pool(source.model_copy(update={"path": path, "embeddings": None}), role, job.settings)
    except UserError as error:
        raise UserError(str(error).replace(f"{role}.path", f"train.{role}_images")) from None


def unneeded(job: "Job") -> set[str]:
    used = {"subset": {"select", "synthesize"}, "real": {"select"}, "synthetic": {"synthesize"}}
    return {"select", "synthesize"} - used.get(job.settings.train.data, set())


def check(job: "Job") -> None:
    if job.settings.train.data == "target" and "target" not in job.roles:
        raise UserError("train.data is target, but there is none; set target.path")
    if job.settings.train.data == "synthetic" and not job.is_on("synthesize"):
        raise UserError("train.data is synthetic, but none are made; set synthesize.pairs")
    for role in job.roles:
        trained_on = job.settings.train.trains_on_target if role == "target" else job.settings.train.data != "target"
        stored = getattr(job.settings, role).embeddings
        if job.settings.train.needs_images and stored and not image_shards(job, role) and trained_on:
            cause = "train.model.name" if job.settings.train.model.name else f"train.scope={job.settings.train.scope}"
            other_way = "unset train.model.name" if job.settings.train.model.name else "set train.scope=heads"
            raise UserError(
                f"{cause} needs images, but the {role} is stored embeddings; "
                f"{other_way}, or name its images in train.{role}_images"
            )
    if job.settings.train.model.name:
        try:
            job.model_folder(job.settings.train.base_model(job.settings))
        except UserError as error:
            raise UserError(str(error).replace(" model.", " train.model.")) from None


def key(job: "Job") -> object:
    images = {
        role: sorted(shard.identity(job.store.digest) for shard in image_shards(job, role) or ()) for role in job.roles
    }
    return (
        (job.settings.train.fingerprint(), job.settings.seed),
        job.model_identity(job.settings.train.base_model(job.settings)),
        images,
    )


def run(job: "Job", out: Path) -> Summary:
    with _lead(job) as team:
        setup, outcome = _train(job, team)
    summary = _summary(job, setup, outcome)
    _export(job, setup, out)
    write_card(out, job.settings.train.base_model(job.settings).name, summary, outcome.trade_off)
    _write_table(out / "log" / "curves.csv", outcome.history.curve, list(outcome.history.curve[0]))
    if outcome.trade_off:
        _write_table(out / "log" / "tradeoff.csv", outcome.trade_off, ["mix", "domain", "general", "general_error"])
    return summary


def follow(job: "Job") -> None:
    """The work of every process but the first. It writes nothing."""
    if job.settings.train.scope != "heads" and not job.find("train"):
        log.setLevel("WARNING")
        announce_device("train")
        with launched_team() as team:
            _train(job, team)


def _lead(job: "Job") -> AbstractContextManager[Team]:
    train, gpus = job.settings.train, torch.cuda.device_count()
    if train.scope == "heads":  # sending the gradients would take longer than computing them
        return nullcontext(Team())
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return launched_team()
    if gpus and (train.processes or 1) > gpus:
        raise UserError(f"train.processes is {train.processes}, but there are {gpus} GPUs; lower it, or unset it")
    return local_team(train.processes or max(1, gpus), job.settings)


def _train(job: "Job", team: Team) -> tuple[Setup, Outcome]:
    scratch = job.store.scratch("train", job.key("train"))
    try:
        setup = set_up(job, team, scratch)
        return setup, _fit_and_mix(job, setup, Checkpoints(scratch, job.settings.train.checkpoint_minutes, team))
    except torch.OutOfMemoryError:
        raise UserError(
            "training ran out of GPU memory; lower train.micro_batch_size or set train.activation_checkpointing=true, "
            "neither of which changes the result"
        ) from None


def _fit_and_mix(job: "Job", setup: Setup, checkpoints: Checkpoints) -> Outcome:
    train, learner, recipe = job.settings.train, setup.learner, setup.recipe
    learner.give_bias(recipe)
    base = learner.weights_now()
    history = fit(learner, recipe, checkpoints, show_progress=True)
    loss_after = learner.loss(learner.first_batch(recipe), recipe)
    require_finite(loss_after, recipe.steps)

    adapted = learner.weights_now()
    curve = trade_off(learner, base, adapted, setup.validation) if setup.validation else []
    mix = choose_mix(curve, train.max_forgetting) if curve else train.mix or 1.0
    set_mix(learner, base, adapted, mix)
    if setup.model.backbone.logit_bias is not None:  # InfoNCE ignores it, and a mix of two good ones need not be good
        learner.fit_bias(replace(recipe, mask_same_caption=True))
    return Outcome(history, loss_after, curve, mix)


def _export(job: "Job", setup: Setup, out: Path) -> None:
    model, heads = setup.model, setup.learner.heads_now()
    if setup.past_heads:
        heads = followed_by(model.heads, heads)
    if model.backbone.logit_bias is not None:
        model.backbone.logit_bias.data.fill_(setup.learner.bias.item())
    save_joined(model, heads, out)
    if job.settings.train.scope == "heads":
        (out / "heads").mkdir()
        save_file(vars(heads), out / "heads" / "heads.safetensors")


def _summary(job: "Job", setup: Setup, outcome: Outcome) -> Summary:
    recipe, scope, pairs = setup.recipe, job.settings.train.scope, sum(setup.sizes.values())
    before, after = outcome.history.curve[0]["loss"], outcome.loss_after
    origins = ", ".join(f"{name} {count:,}" for name, count in setup.sizes.items())
    lines = [f"{scope}: {recipe.steps:,} steps on {pairs:,} pairs ({origins}); loss {before:.3f} to {after:.3f}"]
    scores = {scores["mix"]: scores for scores in outcome.trade_off}
    validation = {
        name: {"pairs": len(rows), "base": scores[0][name], "adapted": scores[outcome.mix][name]}
        for name, rows in setup.validation.items()
    }
    if validation:
        changes = ", ".join(f"{name} {it['base']:.1f} to {it['adapted']:.1f}" for name, it in validation.items())
        lines.append(f"mix {outcome.mix:g}, chosen on validation pairs: {changes}")
    return {
        "scope": scope,
        "objective": recipe.loss,
        "pairs": pairs,
        "sources": setup.sizes,
        "steps": recipe.steps,
        "resumed_at": outcome.history.resumed_at,
        "batch_size": min(recipe.batch_size, pairs),
        "learning_rate": recipe.learning_rate,
        "loss": {"before": before, "after": after},
        "mix": outcome.mix,
        "validation": validation,
        "headline": "\n".join(lines),
    }


def _write_table(file: Path, rows: Sequence[dict[str, float]], columns: list[str]) -> None:
    file.parent.mkdir(exist_ok=True)
    with file.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, columns)
        writer.writeheader()
        writer.writerows(rows)


DEFINITION = Definition(revision=2, unneeded=unneeded, check=check, key=key, run=run)
