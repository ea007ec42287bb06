"""The gradient of a contrastive batch of any size, by gradient caching.

The towers first give every pair's features, a micro-batch at a time and without a graph. The heads and the loss then
run once on the whole batch, which gives the gradients of the heads, the temperature, the bias and each feature. Last,
each micro-batch runs again, to carry its features' gradient back through the tower. The last micro-batch keeps its
graph from the first pass, so a batch that fits in one is computed only once.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from clipsieve.methods.heads import Heads
from clipsieve.training.losses import Contrast
from clipsieve.training.recipe import Recipe
from clipsieve.training.team import Team

LARGEST_SCALE = 100  # open_clip's limit; a model that starts above it is held at its own scale
PAIRS_FOR_BIAS = 512


class Tower(Protocol):
    """Gives the features that enter one head, for pairs named by row."""

    @property
    def micro_batch_size(self) -> int: ...

    def load(self, rows: np.ndarray) -> Any:
        """Read and decode. Runs in another thread, a step ahead."""

    def __call__(self, loaded: Any) -> Tensor:
        """In fp32, on the device. The same input must give the same output twice."""


@dataclass(frozen=True)
class Batch:
    """The inputs are this process's share, in micro-batches. Each distinct caption is among them once."""

    rows: np.ndarray
    caption_of_pair: np.ndarray
    images: list[Any]
    captions: list[Any]

    @property
    def counts(self) -> tuple[int, int]:
        return len(self.rows), int(self.caption_of_pair.max()) + 1


class Learner:
    """A model in training, with the pairs that it trains on. `caption_ids` and `weights` have one entry a row."""

    def __init__(
        self,
        heads: Heads,
        towers: tuple[Tower, Tower],
        caption_ids: np.ndarray,
        weights: Tensor,
        *,
        backbone: Sequence[nn.Parameter] = (),
        bias: float | None = None,
        team: Team | None = None,
    ) -> None:
        self.heads = Heads(*(nn.Parameter(it.detach().contiguous().clone()) for it in vars(heads).values()))
        self.towers, self.caption_ids, self.team = towers, caption_ids, team or Team()
        self.device = heads.image.device
        self.weights = weights.to(self.device, torch.float32)
        self.bias = nn.Parameter(torch.tensor(bias or 0.0, device=self.device))
        self.parameters = [*vars(self.heads).values(), self.bias, *backbone]
        self._has_bias, self._towers_learn = bias is not None, bool(backbone)
        self._largest_log_scale = max(math.log(LARGEST_SCALE), float(heads.log_scale))

    def load(self, rows: np.ndarray) -> Batch:
        _, first_pairs, caption_of_pair = np.unique(self.caption_ids[rows], return_index=True, return_inverse=True)
        images, captions = (
            [tower.load(micro) for micro in _cut(items[self.team.share(len(items))], tower.micro_batch_size)]
            for tower, items in zip(self.towers, (rows, rows[first_pairs]), strict=True)
        )
        return Batch(rows, caption_of_pair, images, captions)

    def first_batch(self, recipe: Recipe) -> Batch:
        return self.load(next(recipe.batches(len(self.weights))))

    @torch.no_grad()
    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Unit embeddings of the batch's images and of its distinct captions."""
        return self.heads.embed(*self._joined(batch, self._first_pass(batch, keep_last_graph=False)))

    @torch.no_grad()
    def loss(self, batch: Batch, recipe: Recipe) -> float:
        return float(self._loss(batch, self._contrast(batch, *self.embed(batch), recipe), recipe))

    def give_bias(self, recipe: Recipe) -> None:
        """For the sigmoid loss, a model with no logit bias starts from the one that fits it best."""
        if recipe.loss == "sigmoid" and not self._has_bias:
            self.fit_bias(recipe)

    @torch.no_grad()
    def fit_bias(self, recipe: Recipe) -> None:
        """Set the logit bias that minimises the sigmoid loss of the first batches, which calibrates its outputs."""
        from scipy.optimize import minimize_scalar

        recipe, pairs = replace(recipe, loss="sigmoid"), len(self.weights)
        count = math.ceil(min(pairs, PAIRS_FOR_BIAS) / recipe.batch_size)
        batches = map(self.load, replace(recipe, steps=count).batches(pairs))
        contrasts = [(batch, self._contrast(batch, *self.embed(batch), recipe)) for batch in batches]
        reach = float(self.heads.log_scale.exp()) + math.log(recipe.batch_size)

        def loss_at(bias: float) -> float:
            self.bias.fill_(bias)
            return sum(float(self._loss(batch, contrast, recipe)) for batch, contrast in contrasts)

        self.bias.fill_(minimize_scalar(loss_at, bounds=(-reach, reach), options={"xatol": 0.01}).x)

    def backward(self, batch: Batch, recipe: Recipe) -> Tensor:
        """Set every parameter's gradient to that of the whole batch's loss, and return the loss."""
        for parameter in self.parameters:
            parameter.grad = None
        outputs = self._first_pass(batch, keep_last_graph=True)
        features = [it.requires_grad_(self._towers_learn) for it in self._joined(batch, outputs)]
        contrast = self._contrast(batch, *self.heads.embed(*features), recipe)

        # Blocks of the loss go back only as far as these copies, so the heads are gone through once.
        inner = [contrast.image_ND, contrast.text_ND, contrast.scale]
        image, text, scale = copies = [it.detach().requires_grad_() for it in inner]
        loss = self._loss(batch, replace(contrast, image_ND=image, text_ND=text, scale=scale), recipe)
        torch.autograd.backward(inner, [_gradient(it) for it in copies])

        if self._towers_learn:
            self.team.add_up(*(_gradient(it) for it in features))
            self._second_pass(batch, outputs, [_gradient(it)[self.team.share(len(it))] for it in features])
        self.team.add_up(*(_gradient(it) for it in self.parameters))
        return loss

    def gradient_norm(self) -> float:
        return float(torch.nn.utils.get_total_norm([_gradient(it) for it in self.parameters]))

    @torch.no_grad()
    def limit_scale(self) -> None:
        self.heads.log_scale.clamp_(max=self._largest_log_scale)

    def weights_now(self) -> list[Tensor]:
        return [parameter.detach().to("cpu", copy=True) for parameter in self.parameters]

    @torch.no_grad()
    def set_weights(self, values: Iterable[Tensor]) -> None:
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.copy_(value)

    def heads_now(self) -> Heads:
        return Heads(*(it.detach().to("cpu", copy=True) for it in vars(self.heads).values()))

    def _first_pass(self, batch: Batch, keep_last_graph: bool) -> list[list[Tensor]]:
        outputs: list[list[Tensor]] = [[], []]
        for tower, inputs, features in zip(self.towers, (batch.images, batch.captions), outputs, strict=True):
            for number, loaded in enumerate(inputs, 1):
                with torch.set_grad_enabled(keep_last_graph and number == len(inputs)):
                    features.append(tower(loaded))
        return outputs

    def _second_pass(self, batch: Batch, outputs: list[list[Tensor]], gradients: list[Tensor]) -> None:
        again = []
        for tower, inputs, features, gradient in zip(
            self.towers, (batch.images, batch.captions), outputs, gradients, strict=True
        ):
            if features:
                *earlier, last = gradient.split([len(it) for it in features])
                features[-1].backward(last)  # first, to free its graph
                again += [(tower, loaded, part) for loaded, part in zip(inputs[:-1], earlier, strict=True)]
        for tower, loaded, part in again:
            tower(loaded).backward(part)

    def _joined(self, batch: Batch, outputs: list[list[Tensor]]) -> list[Tensor]:
        mine = [torch.cat(features).detach() if features else None for features in outputs]
        widths = torch.tensor([0 if it is None else it.shape[1] for it in mine], device=self.device)
        if self.team.size > 1 and min(batch.counts) < self.team.size:
            widths *= self.team.rank == self.team.size - 1  # only the last process is sure to have a share
            self.team.add_up(widths)
        return [
            self.team.join_shares(torch.empty(0, int(width), device=self.device) if it is None else it, count)
            for it, width, count in zip(mine, widths, batch.counts, strict=True)
        ]

    def _contrast(self, batch: Batch, image: Tensor, captions: Tensor, recipe: Recipe) -> Contrast:
        caption_of_pair = torch.from_numpy(batch.caption_of_pair).to(self.device)
        group = caption_of_pair if recipe.mask_same_caption else torch.arange(len(image), device=self.device)
        return Contrast(image, captions.index_select(0, caption_of_pair), self.heads.log_scale.exp(), self.bias, group)

    def _loss(self, batch: Batch, contrast: Contrast, recipe: Recipe) -> Tensor:
        """Also carries each block's gradient back, unless gradients are off."""
        weights = self.weights[batch.rows] / len(batch.rows)
        total = torch.zeros((), device=self.device)
        for block in contrast.blocks(self.team.share(len(weights))):
            loss = contrast.pair_losses(recipe.loss, block) @ weights[block]
            if loss.requires_grad:
                loss.backward()
            total += loss.detach()
        self.team.add_up(total)
        return total


def _cut(rows: np.ndarray, size: int) -> list[np.ndarray]:
    """The short micro-batch comes first, so that the one which is computed only once is a whole one."""
    return [rows[max(0, stop - size) : stop] for stop in reversed(range(len(rows), 0, -size))]


def _gradient(tensor: Tensor) -> Tensor:
    """Zero where this process had no share, or where the loss has no use for the tensor, as InfoNCE for the bias."""
    if tensor.grad is None:
        tensor.grad = torch.zeros_like(tensor)
    return tensor.grad
