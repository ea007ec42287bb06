"""Builds the learner that a job's settings ask for."""

import math
import os
import shutil
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from clipsieve.errors import UserError
from clipsieve.features.stored import ROWS_PER_GATHER, Features
from clipsieve.hardware import best_device, compute_dtype
from clipsieve.methods.heads import Heads
from clipsieve.models.encoder import Encoder
from clipsieve.models.split import SplitModel, load_split
from clipsieve.progress import log, progress
from clipsieve.stages.space import require_same_space
from clipsieve.training.blocks import Allowance
from clipsieve.training.heads import head_learner
from clipsieve.training.learner import Learner
from clipsieve.training.pairs import ImagePairs, one_after_another
from clipsieve.training.recipe import Recipe
from clipsieve.training.sources import choose_sources, loss_weights
from clipsieve.training.team import Team
from clipsieve.training.towers import BackboneTower, backbone_towers, last_blocks_only

if TYPE_CHECKING:
    from clipsieve.stages.job import Job

COMPILE_PAYS_FROM = 500_000  # pairs passed by one process
IMAGES_PER_FETCH = 256


@dataclass(frozen=True)
class Setup:
    """The learner's rows are the training pairs, and then each validation set."""

    model: SplitModel
    learner: Learner
    recipe: Recipe
    sizes: dict[str, int]  # of the parts that are trained on
    validation: dict[str, np.ndarray]
    past_heads: bool  # the learner's heads come after the model's own


def set_up(job: "Job", team: Team, scratch: Path) -> Setup:
    train, base = job.settings.train, job.settings.train.base_model(job.settings)
    sources = choose_sources(job)
    parts = sources.training | sources.validation
    pairs = {
        name: it.images(scratch / name) if train.needs_images or it.features is None else it.features
        for name, it in parts.items()
    }
    sizes = {name: len(pairs[name]) for name in sources.training}
    weights = loss_weights(list(sources.training.values()), list(sizes.values()))
    recipe = train.recipe(len(weights), job.settings.seed)

    model = load_split(job.model_folder(base))
    heads = (
        replace(model.heads, log_scale=torch.tensor(math.log(base.logit_scale))) if base.logit_scale else model.heads
    )
    bias = None if model.backbone.logit_bias is None else model.backbone.logit_bias.item()
    past_heads = job.identity_heads and not train.needs_images
    if past_heads:
        heads = _identity_after(heads, job)
    if train.scope == "heads":
        image, text = _feature_files(job, list(pairs.values()), past_heads, scratch)
        learner = head_learner(heads, image, text, weights, bias)
    else:
        joined = one_after_another([it for it in pairs.values() if isinstance(it, ImagePairs)])
        towers = _towers(job, model, joined, recipe.steps * min(recipe.batch_size, len(weights)) // team.size)
        learning = [parameter for parameter in model.backbone.parameters() if parameter.requires_grad]
        learner = Learner(
            heads.to(best_device()), towers, joined.caption_ids(), weights, backbone=learning, bias=bias, team=team
        )

    stops = dict(zip(pairs, np.cumsum([len(it) for it in pairs.values()]), strict=True))
    validation = {name: np.arange(stops[name] - len(pairs[name]), stops[name]) for name in sources.validation}
    return Setup(model, learner, recipe, sizes, validation, past_heads)


def _towers(
    job: "Job", model: SplitModel, pairs: ImagePairs, pairs_to_pass: int
) -> tuple[BackboneTower, BackboneTower]:
    train, device = job.settings.train, best_device()
    micro_batch_size = train.micro_batch_size or (32 if device.type == "cpu" and train.scope == "full" else 128)
    dtype = compute_dtype(train.precision, device)
    image, text = backbone_towers(model, pairs.images, pairs.captions, device, dtype, micro_batch_size)
    if train.scope == "last_blocks":
        allowance = Allowance(train.cache_gb * 1e9)
        image, text = (last_blocks_only(tower, model, train.blocks, allowance) for tower in (image, text))
    if train.activation_checkpointing:
        for block in image.blocks + text.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    if compiles(train.compile, device, pairs_to_pass):
        for block in image.blocks + text.blocks:  # blocks of one shape share their compiled code
            block.forward = torch.compile(block.forward)
    return image, text


def compiles(asked: bool | None, device: torch.device, pairs_to_pass: int) -> bool:
    """Whether to use torch.compile, which builds Python extensions: in C for Triton on a GPU, in C++ on a CPU."""
    if not (asked or (asked is None and device.type == "cuda" and pairs_to_pass >= COMPILE_PAYS_FROM)):
        return False
    variable, usual = ("CC", ["gcc", "clang"]) if device.type == "cuda" else ("CXX", ["g++", "clang++"])
    compilers = [os.environ[variable]] if variable in os.environ else usual
    if any(map(shutil.which, compilers)) and Path(sysconfig.get_path("include"), "Python.h").is_file():
        return True
    needs = f"torch.compile needs {' or '.join(compilers)}, and Python's headers"
    if asked:
        raise UserError(f"train.compile is true, but {needs}; install them, or unset it")
    log.info("train: not compiled, since %s", needs)
    return False


def _identity_after(heads: Heads, job: "Job") -> Heads:
    stored, own = job.features("pool").heads.image.shape[1], heads.image.shape[1]
    if stored != own:
        raise UserError(
            f"the stored embeddings are {stored} wide, but those of {job.settings.model.name} are {own}; "
            "set model.name to the model that made them, or stop at the subset with --until select"
        )
    require_same_space(job, "stop at the subset with --until select")
    return Heads.identity(own, float(heads.log_scale.exp()))


def _feature_files(
    job: "Job", parts: Sequence[Features | ImagePairs], past_heads: bool, scratch: Path
) -> list[np.ndarray]:
    """All parts' features in two mapped files: a batch is then one lookup, not one for each shard."""

    @cache
    def encoder() -> Encoder:
        return Encoder(job.model_folder(job.settings.train.base_model(job.settings)), job.settings.train.precision)

    def chunks(part: Features | ImagePairs) -> Iterator[tuple[np.ndarray, tuple[Tensor, Tensor]]]:
        if isinstance(part, Features):
            for rows in np.array_split(part.as_stored(), math.ceil(len(part) / ROWS_PER_GATHER)):
                yield rows, part.take(rows)
        else:
            for rows in np.array_split(np.arange(len(part)), math.ceil(len(part) / IMAGES_PER_FETCH)):
                features = encoder().image_files(part.images(rows)), encoder().captions(part.captions(rows))
                yield rows, encoder().heads.embed(*features) if past_heads else features

    total, start = sum(map(len, parts)), 0
    files: list[np.ndarray] = []
    with progress("gather features", total, "pairs") as advance:
        for part in parts:
            for rows, features in chunks(part):
                files = files or [
                    np.memmap(scratch / name, np.float32, "w+", shape=(total, it.shape[1]))
                    for name, it in zip(("image", "text"), features, strict=True)
                ]
                for file, values in zip(files, features, strict=True):
                    file[start + rows] = values.numpy()
                advance(len(rows))
            start += len(part)
    return [np.asarray(file) for file in files]
