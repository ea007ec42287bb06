"""Training the heads alone, on features that are already computed."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from clipsieve.features.stored import hash64
from clipsieve.hardware import best_device
from clipsieve.methods.heads import Heads
from clipsieve.training.learner import Learner
from clipsieve.training.loop import fit
from clipsieve.training.recipe import LARGEST_BATCH, Recipe


@dataclass(frozen=True)
class StoredTower:
    features: np.ndarray  # may be a memory map
    device: torch.device
    micro_batch_size: int = LARGEST_BATCH

    def load(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self.features[rows])

    def __call__(self, loaded: Tensor) -> Tensor:
        return loaded.to(self.device, torch.float32)


def train_heads(
    heads: Heads, image: Tensor, text: Tensor, recipe: Recipe | None = None, weights: Tensor | None = None
) -> Heads:
    """`heads` after training on these pairs' features, on the CPU. `weights` multiply the pairs' losses."""
    recipe = recipe or Recipe.for_pairs(len(image), "heads")
    weights = torch.ones(len(image)) if weights is None else weights / weights.float().mean()
    learner = head_learner(heads, image.cpu().numpy(), text.cpu().numpy(), weights)
    learner.give_bias(recipe)
    fit(learner, recipe)
    return learner.heads_now()


def head_learner(
    heads: Heads, image: np.ndarray, text: np.ndarray, weights: Tensor, bias: float | None = None
) -> Learner:
    """Pairs whose text features are equal have the same caption, as far as the heads can tell."""
    device = best_device()
    caption_ids = np.fromiter((hash64(row.tobytes()) for row in text), np.uint64, len(text))
    towers = StoredTower(image, device), StoredTower(text, device)
    return Learner(heads.to(device), towers, caption_ids, weights, bias=bias)


def followed_by(first: Heads, second: Heads) -> Heads:
    """The heads that do what `second`, trained on the unit embeddings of `first`, does after them."""
    return Heads(first.image @ second.image, first.text @ second.text, second.log_scale)
