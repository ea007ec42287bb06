"""Leaves out the work whose result a tower never reads.

Most of open_clip's own transformers pool a single token, so their last block is needed for that token alone. If they
are causal too, the padding after it is needed nowhere. Any other tower runs as it is.
"""

from functools import partial
from typing import Any

import torch
from open_clip.transformer import ResidualAttentionBlock, VisionTransformer, text_global_pool
from torch import Tensor

LENGTH_STEP = 16  # tokens; few lengths mean few half-empty batches


class ShortTowers:
    """Takes a backbone over, for inference."""

    def __init__(self, backbone: Any) -> None:
        self._backbone, visual = backbone, backbone.visual
        self._text = text = getattr(backbone, "text", backbone)
        self._pooling = getattr(text, "pool_type", None) or getattr(text, "text_pool_type", None)
        self._end_token = getattr(text, "eos_id", getattr(text, "text_eos_id", None))
        has_own_masks = getattr(text, "cls_emb", None) is not None or getattr(text, "use_pad_mask", False)
        self._pools_a_word = _is_plain(text) and self._pooling in ("last", "argmax", "eos") and not has_own_masks
        self._pools_a_patch = (
            isinstance(visual, VisionTransformer)
            and _is_plain(visual)
            and (visual.pool_type, visual.attn_pool) == ("tok", None)
        )

    def image(self, pixels: Tensor) -> Tensor:
        if self._pools_a_patch:
            transformer, first = self._backbone.visual.transformer, pixels.new_zeros(len(pixels), dtype=torch.long)
            transformer.forward = partial(_one_token_everywhere, list(transformer.resblocks), first, None)
        features: Tensor = self._backbone.encode_image(pixels)
        return features

    def lengths(self, tokens: Tensor) -> Tensor:
        """How much of each row `text` needs. That depends on the row alone, and so does its rounding."""
        if not self._pools_a_word or self._text.attn_mask is None:
            return torch.full((len(tokens),), tokens.shape[1])
        return (self._pooled_places(tokens) // LENGTH_STEP + 1) * LENGTH_STEP

    def text(self, tokens: Tensor, length: int) -> Tensor:
        if self._pools_a_word:
            transformer, places = self._text.transformer, self._pooled_places(tokens)
            transformer.forward = partial(_one_token_everywhere, list(transformer.resblocks), places, length)
        features: Tensor = self._backbone.encode_text(tokens)
        return features

    def _pooled_places(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        pooled: Tensor = text_global_pool(places, tokens, self._pooling, self._end_token)
        return pooled


def _is_plain(tower: Any) -> bool:
    blocks = getattr(getattr(tower, "transformer", None), "resblocks", ())
    return {type(block) for block in blocks} == {ResidualAttentionBlock}


def _one_token_everywhere(
    blocks: list[Any], places: Tensor, length: int | None, tokens_NLD: Tensor, attn_mask: Tensor | None = None
) -> Tensor:
    """The output at `places`, repeated at every place, so that the tower's own pooling finds it."""
    *earlier, last = blocks
    x, mask = tokens_NLD[:, :length].contiguous(), None if attn_mask is None else attn_mask[:length, :length]
    for block in earlier:
        x = block(x, attn_mask=mask)
    pooled = torch.arange(len(x), device=x.device)[:, None], places[:, None]
    normed, own_mask = last.ln_1(x), None if mask is None else mask[places, None, None]
    x = x[pooled] + last.ls_1(last.attention(normed[pooled], normed, normed, own_mask))
    return (x + last.ls_2(last.mlp(last.ln_2(x)))).expand_as(tokens_NLD)
