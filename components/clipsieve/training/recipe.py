"""How long and how fast to train, and in what order. Imports no torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

import numpy as np

from clipsieve.settings.train import Loss, Train
from clipsieve.training.scopes import SCOPES, scope_named

LARGEST_BATCH = 32768
BATCHES_PER_EPOCH = 256  # at least, before the batch grows
PRESETS: dict[str, dict[str, Any]] = {
    "chips": {"batch_size": 32768, "learning_rate": 1e-6, "epochs": 5, "warmup": 0.0, "mask_same_caption": False}
}
RECIPE_SETTINGS = (
    "steps",
    "epochs",
    "batch_size",
    "learning_rate",
    "warmup",
    "weight_decay",
    "loss",
    "mask_same_caption",
)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """AdamW with a linear warm-up and a cosine decay. The defaults suit both heads on a few thousand pairs."""

    steps: int = SCOPES["both_heads"].steps
    batch_size: int = SCOPES["both_heads"].batch_size
    learning_rate: float = SCOPES["both_heads"].learning_rate
    warmup: float = SCOPES["both_heads"].warmup  # as a share of the steps
    weight_decay: float = 0.0
    loss: Loss = "infonce"
    mask_same_caption: bool = True
    seed: int = 0

    @staticmethod
    def for_pairs(pairs: int, scope: str, **chosen: Any) -> "Recipe":
        """The default for this many pairs, apart from the fields, or the `epochs`, in `chosen`."""
        return RecipeRule.for_scope(scope, **chosen).recipe(pairs)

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


@dataclass(frozen=True)
class RecipeRule:
    """A recipe with every default filled in, before the number of pairs is known. Keys are made of it."""

    smallest: Recipe  # its steps and its batch grow with the pairs
    epochs: float
    largest_batch: int
    batches_per_epoch: int

    @staticmethod
    def for_scope(name: str, epochs: float | None = None, **chosen: Any) -> "RecipeRule":
        scope = scope_named(name)
        steps = 1 if epochs else scope.steps
        default = Recipe(
            steps=steps, batch_size=scope.batch_size, learning_rate=scope.learning_rate, warmup=scope.warmup
        )
        epochs = 0 if "steps" in chosen else epochs or scope.epochs
        largest_batch = chosen.get("batch_size", LARGEST_BATCH)
        return RecipeRule(replace(default, **chosen), float(epochs), largest_batch, BATCHES_PER_EPOCH)

    @staticmethod
    def for_settings(train: Train, seed: int) -> "RecipeRule":
        chosen = {name: getattr(train, name) for name in RECIPE_SETTINGS if getattr(train, name) is not None}
        return RecipeRule.for_scope(train.scope, seed=seed, **PRESETS.get(train.preset or "", {}) | chosen)

    def recipe(self, pairs: int) -> Recipe:
        grown = 2 ** int(math.log2(max(1, pairs / self.batches_per_epoch)))
        batch_size = min(max(self.smallest.batch_size, grown), self.largest_batch)
        steps = max(self.smallest.steps, math.ceil(self.epochs * _batches_per_epoch(pairs, batch_size)))
        return replace(self.smallest, steps=steps, batch_size=batch_size)


def _batches_per_epoch(pairs: int, batch_size: int) -> int:
    return min(math.ceil(pairs / batch_size), max(1, pairs // 2))  # a lone pair has nothing to be contrasted with
