"""One table of open_clip's weights and transformers' names for them, which serves both directions."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from clipsieve.models.convert import Unconvertible

State = Mapping[str, Tensor]

ACTIVATIONS = ("gelu", "gelu_pytorch_tanh", "quick_gelu")  # by transformers' names
QKV = "self_attn.q_proj.* self_attn.k_proj.* self_attn.v_proj.*"

# open_clip's names, then transformers'. `*` stands for weight and bias. Several names are joined end to end,
# and `.T` transposes. A row whose open_clip names a model lacks does not apply to it.
OPEN_CLIP_BLOCK = {
    "ln_1.*": "layer_norm1.*",
    "attn.in_proj_*": QKV,
    "attn.out_proj.*": "self_attn.out_proj.*",
    "ln_2.*": "layer_norm2.*",
    "mlp.c_fc.*": "mlp.fc1.*",
    "mlp.c_proj.*": "mlp.fc2.*",
}
TIMM_BLOCK = {
    "norm1.*": "layer_norm1.*",
    "attn.qkv.*": QKV,
    "attn.proj.*": "self_attn.out_proj.*",
    "norm2.*": "layer_norm2.*",
    "mlp.fc1.*": "mlp.fc1.*",
    "mlp.fc2.*": "mlp.fc2.*",
}
TEXT = {
    "token_embedding.weight": "embeddings.token_embedding.weight",
    "positional_embedding": "embeddings.position_embedding.weight",
    "ln_final.*": "final_layer_norm.*",
}
CLIP_VISION = {
    "conv1.weight": "embeddings.patch_embedding.weight",
    "class_embedding": "embeddings.class_embedding",
    "positional_embedding": "embeddings.position_embedding.weight",
    "ln_pre.*": "pre_layrnorm.*",  # so spelled
    "ln_post.*": "post_layernorm.*",
}
SIGLIP_VISION = {
    "patch_embed.proj.*": "embeddings.patch_embedding.*",
    "pos_embed": "embeddings.position_embedding.weight",
    "norm.*": "post_layernorm.*",
    "attn_pool.latent": "head.probe",
    "attn_pool.q.* attn_pool.kv.*": "head.attention.in_proj_*",
    "attn_pool.proj.*": "head.attention.out_proj.*",
    "attn_pool.norm.*": "head.layernorm.*",
    "attn_pool.mlp.fc1.*": "head.mlp.fc1.*",
    "attn_pool.mlp.fc2.*": "head.mlp.fc2.*",
}


@dataclass(frozen=True)
class Row:
    ours: tuple[str, ...]
    theirs: tuple[str, ...]
    transposed: bool


def to_open_clip(theirs: State, empty_ours: State, config: Any) -> dict[str, Tensor]:
    """`empty_ours` gives the names and the shapes. `config` is transformers'."""
    state: dict[str, Tensor] = {}
    for row in _table(empty_ours, config):
        state |= _regrouped([theirs[name] for name in row.theirs], row.ours, empty_ours, row.transposed)
    return state


def to_transformers(ours: State, empty_theirs: State, config: Any) -> dict[str, Tensor]:
    table = [row for row in _table(ours, config) if set(row.theirs) <= set(empty_theirs)]
    if left_over := sorted(set(ours).difference(*(row.ours for row in table))):
        raise Unconvertible(f"transformers' {config.model_type} has no place for its weights {left_over[0]}")
    # A bias that ours lacks is a zero. If anything else stays zero, the check on samples refuses the model.
    state = {name: torch.zeros(value.shape) for name, value in empty_theirs.items()}
    for row in table:
        state |= _regrouped([ours[name] for name in row.ours], row.theirs, empty_theirs, row.transposed)
    return state


def activation_name(activation: Callable[[Tensor], Tensor]) -> str:
    """By its values, since each library has several names and classes for the same function."""
    x = torch.linspace(-4, 4, 33)
    for name in ACTIVATIONS:
        if torch.allclose(activation(x), ACT2FN[name](x), atol=1e-5):
            return name
    raise Unconvertible(f"its activation is {type(activation).__name__}, not a kind of GELU")


def _regrouped(values: list[Tensor], names: tuple[str, ...], empty: State, transposed: bool) -> dict[str, Tensor]:
    joined = torch.cat([(value.T if transposed else value).flatten() for value in values])
    sizes = [empty[name].numel() for name in names]
    if sum(sizes) != len(joined):
        raise Unconvertible(f"its weights for {names[0]} have a shape that the other library lacks")
    return {name: part.view(empty[name].shape).clone() for name, part in zip(names, joined.split(sizes), strict=True)}


def _table(ours: State, config: Any) -> list[Row]:
    is_siglip = config.model_type == "siglip"
    text = "text." if "text.positional_embedding" in ours else ""
    head = "text_model.head" if is_siglip else "text_projection"
    ends = {
        "logit_scale": "logit_scale",
        "logit_bias": "logit_bias",
        "visual.proj.T": "visual_projection.weight",
        f"{text}text_projection.T": f"{head}.weight",
        f"{text}text_projection.*": f"{head}.*",
    }
    text_blocks, image_blocks = config.text_config.num_hidden_layers, config.vision_config.num_hidden_layers
    rows = [
        *_rows(ends, "", ""),
        *_rows(TEXT, text, "text_model."),
        *_blocks(OPEN_CLIP_BLOCK, f"{text}transformer.resblocks", "text_model", text_blocks),
    ]
    if is_siglip:
        rows += _rows(SIGLIP_VISION, "visual.trunk.", "vision_model.")
        rows += _blocks(TIMM_BLOCK, "visual.trunk.blocks", "vision_model", image_blocks)
    else:
        rows += _rows(CLIP_VISION, "visual.", "vision_model.")
        rows += _blocks(OPEN_CLIP_BLOCK, "visual.transformer.resblocks", "vision_model", image_blocks)
    return [row for row in rows if all(name in ours for name in row.ours)]


def _blocks(names: dict[str, str], our_blocks: str, their_tower: str, count: int) -> Iterator[Row]:
    for block in range(count):
        yield from _rows(names, f"{our_blocks}.{block}.", f"{their_tower}.encoder.layers.{block}.")


def _rows(names: dict[str, str], our_prefix: str, their_prefix: str) -> Iterator[Row]:
    for ours, theirs in names.items():
        for kind in ("weight", "bias") if "*" in ours else ("",):
            yield Row(
                tuple(our_prefix + name for name in ours.removesuffix(".T").replace("*", kind).split()),
                tuple(their_prefix + name for name in theirs.replace("*", kind).split()),
                ours.endswith(".T"),
            )
