"""How long and how fast to train, and in what order. Imports no torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any, Literal

import numpy as np

Scope = Literal["full", "last_blocks", "heads"]
Loss = Literal["infonce", "sigmoid"]

EPOCHS = 5
LARGEST_BATCH = 32768
BATCHES_PER_EPOCH = 256  # at least, before the batch grows
LEARNING_RATES = {"full": 1e-5, "last_blocks": 1e-4, "heads": 3e-4}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """AdamW with a linear warm-up and a cosine decay. The defaults suit the heads on a few thousand pairs."""

    steps: int = 300
    batch_size: int = 128
    learning_rate: float = LEARNING_RATES["heads"]
    warmup: float = 0.0  # as a share of the steps
    weight_decay: float = 0.0
    loss: Loss = "infonce"
    mask_same_caption: bool = True
    seed: int = 0

    @staticmethod
    def for_pairs(pairs: int, scope: Scope, epochs: float | None = None, **chosen: Any) -> "Recipe":
        """The default for this many pairs, apart from the fields in `chosen`."""
        recipe = Recipe(learning_rate=LEARNING_RATES[scope])
        if scope != "heads":
            recipe = replace(recipe, steps=1, batch_size=64, warmup=0.1)
        grown = 2 ** int(math.log2(max(1, pairs / BATCHES_PER_EPOCH)))
        batch_size = chosen.get("batch_size") or min(max(recipe.batch_size, grown), LARGEST_BATCH)
        steps = math.ceil((epochs or EPOCHS) * _batches_per_epoch(pairs, batch_size))
        sized: dict[str, Any] = {"batch_size": batch_size, "steps": steps if epochs else max(steps, recipe.steps)}
        return replace(recipe, **sized | chosen)

    def learning_rate_at(self, step: int) -> float:
        warmup_steps = int(self.warmup * self.steps)
        if step < warmup_steps:
            return self.learning_rate * (step + 1) / (warmup_steps + 1)
        return self.learning_rate * (1 + math.cos(math.pi * (step - warmup_steps) / (self.steps - warmup_steps))) / 2

    def batches(self, pairs: int, first_step: int = 0) -> Iterator[np.ndarray]:
        """The rows of each step. An epoch is cut into nearly equal batches, so no pair is dropped or repeated."""
        per_epoch = _batches_per_epoch(pairs, self.batch_size)
        first_epoch, skipped = divmod(first_step, per_epoch)
        orders = (np.random.default_rng([self.seed, epoch]).permutation(pairs) for epoch in count(first_epoch))
        batches = (batch for order in orders for batch in np.array_split(order, per_epoch))
        return islice(batches, skipped, skipped + self.steps - first_step)


def _batches_per_epoch(pairs: int, batch_size: int) -> int:
    return min(math.ceil(pairs / batch_size), max(1, pairs // 2))  # a lone pair has nothing to be contrasted with
