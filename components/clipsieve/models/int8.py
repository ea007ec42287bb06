"""Inference in 8-bit integers, for CPUs without bf16. docs/speed.md has its speed and its error.

Each block of a tower is watched on a few made-up inputs, smoothed by what was seen (Xiao et al., SmoothQuant, 2023)
and handed to onnxruntime. Nothing is learnt from the user's data, so a pair's features depend on the model alone.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from open_clip.transformer import ResidualAttentionBlock
from PIL import Image, ImageDraw
from timm.models.vision_transformer import Block as TimmBlock
from torch import Tensor, nn

from clipsieve.models.int8_block import Affine, Block, session_of

SAMPLE_CAPTIONS = (
    "a photo of a dog",
    "Two people in red coats walk along a wet street at night, past a shop window and a row of parked bicycles.",
    "Figure 3: axial CT shows a 2.5 cm mass (arrow) in the left lobe. The stained section has many small, dark cells.",
)
# Of what a block adds to its input. Rounding gives about 0.03; more means that the block is too sensitive for it, or
# has a part that the graph lacks.
LARGEST_ERROR = 0.1

# A block's norms, its attention's last layer, and its MLP.
PARTS = {
    ResidualAttentionBlock: attrgetter("ln_1", "attn.out_proj", "ln_2", "mlp"),
    TimmBlock: attrgetter("norm1", "attn.proj", "norm2", "mlp"),
}
ACTIVATIONS = {"GELU": "Gelu", "GELUTanh": "FastGelu", "QuickGELU": "QuickGelu"}


@dataclass(frozen=True)
class Call:
    input: Tensor
    mask: Tensor | None
    output: Tensor


def sample_pictures(height: int, width: int) -> Tensor:
    """Unlike each other, as real ones are: blurred colours, grey blobs on black, and sharp shapes on white."""
    chance, size = np.random.default_rng(0), np.array([width, height])

    def blobs(count: int) -> np.ndarray:
        coarse = Image.fromarray(chance.integers(256, size=(count, count, 3), dtype=np.uint8))
        return np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC), np.float32)

    colours = 0.6 * blobs(4) + 0.25 * blobs(16) + 0.15 * blobs(64)
    greys = (2 * blobs(6) + 0.25 * blobs(48) - 250)[..., [0, 0, 0]]
    pen = ImageDraw.Draw(shapes := Image.new("RGB", (width, height), "white"))
    for number in range(1, 300):
        centre, half = size * chance.uniform(0.15, 0.85, 2), size * chance.uniform(0.1, 0.35, 2) / number**0.5
        colour = chance.normal(chance.integers(256), 40, 3).clip(0, 255).astype(int)
        (pen.ellipse if number % 2 else pen.rectangle)([*(centre - half), *(centre + half)], fill=tuple(colour))
    return torch.from_numpy(np.stack([colours, greys, np.asarray(shapes)]).clip(0, 255).astype(np.uint8))


def quantise(backbone: nn.Module, run_tower: Callable[[], object]) -> int:
    """Moves the blocks that `run_tower` calls to int8, but for those that cannot bear it. Returns how many moved."""
    modules = [module for module in backbone.modules() if type(module) in PARTS]
    calls = _watched([*modules, *(part for module in modules for part in PARTS[type(module)](module))], run_tower)
    threads, moved = ThreadPoolExecutor(torch.get_num_threads()), 0
    for place, module in enumerate(module for module in modules if module in calls):
        if block := _smoothed_block(module, calls):
            forward = partial(_row_by_row, session_of(block, is_first=place == 0), threads)
            given, expected = calls[module].input[:1], calls[module].output[:1]
            if (forward(given) - expected).norm() <= LARGEST_ERROR * (expected - given).norm():
                module.forward, moved = forward, moved + 1
    return moved


def _watched(modules: list[nn.Module], run: Callable[[], object]) -> dict[nn.Module, Call]:
    calls = {}

    def note(module: nn.Module, arguments: tuple, keywords: dict[str, Any], output: Tensor) -> None:
        calls[module] = Call(arguments[0], keywords.get("attn_mask"), output)

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
        run()
    return calls


def _smoothed_block(module: Any, calls: dict[nn.Module, Call]) -> Block | None:
    """The same function, with other weights. None if the graph cannot express it."""
    (norm_1, project, norm_2, mlp), mask = PARTS[type(module)](module), calls[module].mask
    widen, activation, *_, narrow = (
        layer for layer in mlp.children() if not isinstance(layer, nn.Dropout | nn.Identity)
    )
    if isinstance(module, TimmBlock):
        qkv = _affine(module.attn.qkv)
    else:
        qkv = Affine(module.attn.in_proj_weight, module.attn.in_proj_bias)
    has_own_masks = mask is not None and mask.dim() > 2  # one for all rows is causal
    if has_own_masks or type(activation).__name__ not in ACTIVATIONS or len(widen.weight) != narrow.in_features:
        return None

    first_norm, qkv = _smoothed(_affine(norm_1), qkv, calls[norm_1].output)
    # Attention averages the values, so what is done to a channel of theirs is done to that of its result.
    qkv, projection = _smoothed(qkv, _affine(project), calls[project].input)
    second_norm, widening = _smoothed(_affine(norm_2), _affine(widen), calls[norm_2].output)
    return Block(
        *(first_norm, qkv, projection, second_norm, widening, _affine(narrow)),
        epsilon=norm_1.eps,
        heads=module.attn.num_heads,
        causal=mask is not None,
        activation=ACTIVATIONS[type(activation).__name__],
    )


def _affine(layer: Any) -> Affine:
    return Affine(layer.weight, torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias)


def _smoothed(before: Affine, after: Affine, between: Tensor) -> tuple[Affine, Affine]:
    """Centres the channels between two layers, and shares their spread evenly with the weights that read them.

    A few channels are far larger than the rest, which would otherwise round to a handful of values.
    The channels are the last outputs of `before`.
    """
    spread, centre = torch.std_mean(between.flatten(0, -2), 0)
    scale = (spread.clamp_min(1e-3) / after.weight.square().mean(0).sqrt().clamp_min(1e-6)).sqrt()
    weight, bias, channels = before.weight.clone(), before.bias.clone(), slice(-len(scale), None)
    weight[channels] /= scale if weight.dim() == 1 else scale[:, None]
    bias[channels] = (bias[channels] - centre) / scale
    return Affine(weight, bias), Affine(after.weight * scale, after.bias + after.weight @ centre)


def _row_by_row(session: Any, threads: ThreadPoolExecutor, tokens_NLD: Tensor, **_: object) -> Tensor:
    """A thread takes a whole row, which fits its cache and leaves the result the same for any number of threads."""
    rows = threads.map(lambda row: session.run(None, {"tokens": row})[0], tokens_NLD.contiguous().numpy())
    return torch.from_numpy(np.stack(list(rows)))
