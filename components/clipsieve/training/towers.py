"""The backbones in training, and the scope `full`: half-precision arithmetic on fp32 weights.

They stay in evaluation mode. With no dropout and fixed batch statistics, a micro-batch gives the same features in both
passes of gradient caching, whatever else is in it.
"""

import os
import shutil
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from clipsieve.errors import UserError
from clipsieve.hardware import autocast, best_device, compute_dtype, pinned, send
from clipsieve.models.convolutions import unstride_pointwise_convolutions
from clipsieve.models.feed import Feed
from clipsieve.models.inputs import ModelInputs
from clipsieve.models.windows import mean_of_windows
from clipsieve.progress import log
from clipsieve.training.learner import Learner, Tower
from clipsieve.training.phase import Phase

MICRO_BATCH_SIZE, FULL_MICRO_BATCH_ON_CPU = 128, 32
CPU_IMAGES, CPU_CAPTIONS = 8, 24  # a CPU is a fifth faster on pieces whose temporaries stay in its cache
COMPILE_PAYS_FROM = 500_000  # pairs passed by one process

# Where open_clip's towers keep their stack of blocks.
IMAGE_STACKS = ("visual.transformer.resblocks", "visual.trunk.blocks", "visual.trunk.stages", "visual.layer4")
TEXT_STACKS = ("transformer.resblocks", "text.transformer.resblocks", "text.transformer.encoder.layer")

Encode = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class BackboneTower:
    read: Callable[[np.ndarray], Tensor]
    encode: Encode
    blocks: list[nn.Module]
    blank: Tensor  # one input, on the device
    pools_by_input: bool  # a text tower looks at its tokens again after the blocks, so it always needs them
    dtype: torch.dtype
    micro_batch_size: int
    piece_size: int  # inputs in one call of the model

    def load(self, rows: np.ndarray) -> Tensor:
        return pinned(self.read(rows), self.blank.device)

    def __call__(self, loaded: Tensor) -> Tensor:
        inputs = send(loaded, self.blank.device)
        return torch.cat([self.autocast_encode(piece) for piece in inputs.split(self.piece_size)])

    def autocast_encode(self, inputs: Tensor) -> Tensor:
        with autocast(inputs.device, self.dtype):
            return self.encode(inputs).float()


def build_learner(phase: Phase) -> Learner:
    towers = backbone_towers(phase, FULL_MICRO_BATCH_ON_CPU if best_device().type == "cpu" else MICRO_BATCH_SIZE)
    return backbone_learner(phase, towers, [block for tower in towers for block in tower.blocks])


def backbone_towers(phase: Phase, default_micro_batch: int = MICRO_BATCH_SIZE) -> tuple[BackboneTower, BackboneTower]:
    """The image tower and the text tower. Moves the backbone to the device."""
    pairs, device = phase.image_pairs, best_device()
    dtype = compute_dtype(phase.settings.precision, device)
    micro_batch_size = phase.settings.micro_batch_size or default_micro_batch
    backbone, inputs = phase.model.backbone.to(device, torch.float32), ModelInputs(phase.model, dtype)
    feed = Feed(inputs, device)
    if device.type == "cpu":
        unstride_pointwise_convolutions(backbone)
    for name in ("logit_scale", "logit_bias"):  # the learner has its own
        if getattr(backbone, name) is not None:
            getattr(backbone, name).requires_grad_(False)

    def find_blocks(stacks: Sequence[str]) -> list[nn.Module]:
        modules = dict(backbone.named_modules())
        return next((list(modules[name].children()) for name in stacks if name in modules), [])

    image = BackboneTower(
        read=partial(feed.batch, pairs.images),
        encode=lambda batch: backbone.encode_image(inputs.normalized(batch)),
        blocks=find_blocks(IMAGE_STACKS),
        blank=torch.zeros(1, *inputs.shape, dtype=torch.uint8, device=device),
        pools_by_input=False,
        dtype=dtype,
        micro_batch_size=micro_batch_size,
        piece_size=CPU_IMAGES if device.type == "cpu" else micro_batch_size,
    )
    tokens, encode_text = feed.tokens, backbone.encode_text
    if phase.long_captions == "mean":
        tokens, encode_text = inputs.window_tokens, partial(mean_of_windows, encode_text)
    text = replace(
        image,
        read=lambda rows: tokens(pairs.captions(rows)),
        encode=encode_text,
        blocks=find_blocks(TEXT_STACKS),
        blank=tokens(["a"]).to(device),
        pools_by_input=True,
        piece_size=CPU_CAPTIONS if device.type == "cpu" else micro_batch_size,
    )
    return image, text


def backbone_learner(phase: Phase, towers: Sequence[Tower], learning_blocks: Sequence[nn.Module]) -> Learner:
    """Trains the model's own heads too. One that was added stays an identity, so the architecture stays the base's."""
    return Learner(
        phase.heads.to(best_device()),
        towers,
        phase.image_pairs.caption_ids(),
        phase.weights,
        backbone=learning_parameters(phase, learning_blocks),
        frozen=["image"] if phase.model.image_head_added else [],
        bias=phase.logit_bias,
        group=phase.group,
        dtype=compute_dtype(phase.settings.precision, best_device()),
    )


def learning_parameters(phase: Phase, learning_blocks: Sequence[nn.Module]) -> list[nn.Parameter]:
    """Those of the backbone that the scope has not frozen. Their blocks are checkpointed or compiled as asked."""
    recipe, device = phase.recipe, best_device()
    pairs_to_pass = recipe.steps * min(recipe.batch_size, len(phase.weights)) // phase.group.world_size
    compiled = compiles(phase.settings.compile, device, pairs_to_pass)
    for block in learning_blocks:
        if phase.settings.activation_checkpointing:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if compiled:  # blocks of one shape share their compiled code
            block.forward = torch.compile(block.forward)
    return [parameter for parameter in phase.model.backbone.parameters() if parameter.requires_grad]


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
