"""An image tower whose learning blocks see a quarter of the tokens while they train.

Each step merges them around other centres, which also varies an image whose frozen blocks ran only once.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from open_clip.transformer import ResidualAttentionBlock
from timm.layers import AttentionPoolLatent
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from clipsieve.methods.token_merging import merge_tokens
from clipsieve.training.last_blocks import CacheBudget, CachingTower
from clipsieve.training.towers import BackboneTower

SHRINKAGE, FEWEST_TOKENS = 4, 48
ORDERS = 1021  # random orders of the tokens, from which an image's row and the step pick one


def can_merge(blocks: list[nn.Module], visual: Any) -> bool:
    """Only plain blocks ignore where a token stands. Those with windows or rotary positions do not.

    The pooling must heed how many tokens a mean stands for, which an average of the tokens would not.
    """
    if not all(type(block) in (Block, ResidualAttentionBlock) for block in blocks):
        return False
    if hasattr(visual, "trunk"):
        return getattr(visual.trunk, "global_pool", None) in ("token", "map")
    return visual.pool_type == "tok" and visual.attn_pool is None


@cache
def _orders(tokens: int) -> Tensor:
    return torch.rand(ORDERS, tokens, generator=torch.Generator().manual_seed(0))


class MergingTower(CachingTower):
    def __init__(self, tower: BackboneTower, count: int, budget: CacheBudget, visual: Any) -> None:
        super().__init__(tower, count, budget)
        pools = [module for module in visual.modules() if isinstance(module, AttentionPoolLatent)]
        self._attending = tower.blocks[-count:] + pools
        self._class_tokens = visual.trunk.num_prefix_tokens if hasattr(visual, "trunk") else 1
        self._seed: int | None = None

    @contextmanager
    def merging(self, seed: int) -> Iterator[None]:
        """Outside this block every token is passed, as in the exported model."""
        self._seed, self._piece_size = seed % ORDERS, SHRINKAGE * self._tower.piece_size
        try:
            yield
        finally:
            self._seed, self._piece_size = None, self._tower.piece_size

    def _run_from(self, rows: list[int], frozen_output: Tensor, stand_in: Tensor) -> Tensor:
        kept, patches = frozen_output[:, : self._class_tokens], frozen_output[:, self._class_tokens :]
        count = max(FEWEST_TOKENS, patches.shape[1] // SHRINKAGE)
        if self._seed is None or count >= patches.shape[1]:
            return super()._run_from(rows, frozen_output, stand_in)

        orders = _orders(patches.shape[1])[(torch.tensor(rows) + self._seed) % ORDERS]
        means, sizes = merge_tokens(patches, count, orders.to(patches))
        bias = F.pad(sizes.log(), (self._class_tokens, 0))[:, None, None].to(self._tower.dtype)

        def with_bias(module: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> Any:
            return args, kwargs | {"attn_mask": bias[..., -args[0].shape[1] :]}  # a pool may skip the class tokens

        with ExitStack() as hooks:
            for module in self._attending:
                hooks.enter_context(module.register_forward_pre_hook(with_bias, with_kwargs=True))
            return super()._run_from(rows, torch.cat([kept, means], 1), stand_in)
