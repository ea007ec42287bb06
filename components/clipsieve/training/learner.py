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

from clipsieve.features.stored import hash64
from clipsieve.methods.heads import Heads
from clipsieve.training.loss_scale import LossScale
from clipsieve.training.losses import Contrast
from clipsieve.training.process_group import ProcessGroup
from clipsieve.training.recipe import Recipe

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
    def seed(self) -> int:
        """For a step's noise, which is then the same after resuming, and with any number of processes."""
        return hash64(self.rows.tobytes())


class Learner:
    """A model in training, with the pairs that it trains on. `caption_ids` and `weights` have one entry a row."""

    lowers_scale = False  # if it does, the model's own logit bias no longer suits
    mixes: tuple[float, ...] = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)  # those that validation tries

    def __init__(
        self,
        heads: Heads,
        towers: Sequence[Tower],  # for images and for captions
        caption_ids: np.ndarray,
        weights: Tensor,
        *,
        backbone: Sequence[nn.Parameter] = (),
        frozen: Sequence[str] = (),  # fields of `heads`
        bias: float | None = None,
        group: ProcessGroup | None = None,
        dtype: torch.dtype = torch.float32,  # of the backbone's arithmetic
    ) -> None:
        copies = {name: tensor.detach().contiguous().clone() for name, tensor in vars(heads).items()}
        self.heads = Heads(*(nn.Parameter(tensor, name not in frozen) for name, tensor in copies.items()))
        self.towers, self.caption_ids, self.group = towers, caption_ids, group or ProcessGroup()
        self.device, self.loss_scale = heads.image.device, LossScale(dtype)
        self.weights = weights.to(self.device, torch.float32)
        self.bias = nn.Parameter(torch.tensor(bias or 0.0, device=self.device))
        self.parameters = [*vars(self.heads).values(), self.bias, *backbone]
        self._has_bias, self._towers_learn = bias is not None, bool(backbone)
        self._largest_log_scale = max(math.log(LARGEST_SCALE), float(heads.log_scale))

    def load(self, rows: np.ndarray) -> Batch:
        _, first_pairs, caption_of_pair = np.unique(self.caption_ids[rows], return_index=True, return_inverse=True)
        images, captions = (
            [tower.load(micro) for micro in _micro_batches(items[self.group.share(len(items))], tower.micro_batch_size)]
            for tower, items in zip(self.towers, (rows, rows[first_pairs]), strict=True)
        )
        return Batch(rows, caption_of_pair, images, captions)

    @torch.no_grad()
    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Unit embeddings of the batch's images and of its distinct captions."""
        return self.heads.embed(*self._gathered(batch, self._first_pass(batch, keep_last_graph=False)))

    @torch.no_grad()
    def loss(self, batch: Batch, recipe: Recipe) -> float:
        return float(self._loss(batch, self._contrast(batch, *self.embed(batch), recipe), recipe))

    def init_logit_bias(self, recipe: Recipe) -> None:
        """For the sigmoid loss, a model with no suitable logit bias starts from the one that fits it best."""
        if recipe.loss == "sigmoid" and (self.lowers_scale or not self._has_bias):
            self.fit_logit_bias(recipe)

    @torch.no_grad()
    def fit_logit_bias(self, recipe: Recipe) -> None:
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
        while True:
            for parameter in self.parameters:
                parameter.grad = None
            loss = self._own_gradients(batch, recipe)
            gradients = [gradient_of(parameter) for parameter in self.parameters if parameter.requires_grad]
            self.group.all_reduce(*gradients)
            if self.loss_scale.undo(gradients):
                return loss

    def _own_gradients(self, batch: Batch, recipe: Recipe) -> Tensor:
        """Add this process's part of them."""
        outputs = self._first_pass(batch, keep_last_graph=True)
        features = [side.requires_grad_(self._towers_learn) for side in self._gathered(batch, outputs)]
        contrast = self._contrast(batch, *self.heads.embed(*features), recipe)

        # Blocks of the loss go back only as far as these copies, so the heads are gone through once.
        inner = [contrast.image_ND, contrast.text_ND, contrast.scale]
        image, text, scale = copies = [tensor.detach().requires_grad_() for tensor in inner]
        loss = self._loss(batch, replace(contrast, image_ND=image, text_ND=text, scale=scale), recipe)
        learning = [place for place, tensor in enumerate(inner) if tensor.requires_grad]
        torch.autograd.backward(
            [inner[place] for place in learning], [gradient_of(copies[place]) for place in learning]
        )

        if self._towers_learn:
            self.group.all_reduce(*map(gradient_of, features))
            self._second_pass(batch, outputs, [gradient_of(side)[self.group.share(len(side))] for side in features])
        return loss

    @torch.no_grad()
    def limit_scale(self) -> None:
        self.heads.log_scale.clamp_(max=self._largest_log_scale)

    def weights_now(self) -> list[Tensor]:
        return [parameter.detach().to("cpu", copy=True) for parameter in self.parameters]

    @torch.no_grad()
    def set_weights(self, values: Iterable[Tensor]) -> None:
        for parameter, value in zip(self.parameters, values, strict=True):
            parameter.copy_(value)

    def adapted_weights(self, base: Sequence[Tensor]) -> list[Tensor]:
        """After training from `base`: the weights at a mix of 1."""
        return self.weights_now()

    def heads_now(self) -> Heads:
        return Heads(*(tensor.detach().to("cpu", copy=True) for tensor in vars(self.heads).values()))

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
            if features and features[-1].requires_grad:  # this process has a share, and the tower learns
                *earlier, last = gradient.split(list(map(len, features)))
                features[-1].backward(last)  # first, to free its graph
                again += [(tower, loaded, part) for loaded, part in zip(inputs[:-1], earlier, strict=True)]
        for tower, loaded, part in again:
            tower(loaded).backward(part)

    def _gathered(self, batch: Batch, outputs: list[list[Tensor]]) -> list[Tensor]:
        """The features of all the batch's images and distinct captions, from every process."""
        counts, world_size = (len(batch.rows), int(batch.caption_of_pair.max()) + 1), self.group.world_size
        widths = torch.tensor([features[0].shape[1] if features else 0 for features in outputs], device=self.device)
        if min(counts) < world_size:
            widths *= self.group.rank == world_size - 1  # only the last process is sure to have a share
            self.group.all_reduce(widths)
        gathered = []
        for features, width, count in zip(outputs, widths.tolist(), counts, strict=True):
            share = torch.cat(features).detach() if features else torch.empty(0, width, device=self.device)
            gathered.append(self.group.all_gather(share, count))
        return gathered

    def _contrast(self, batch: Batch, image: Tensor, captions: Tensor, recipe: Recipe) -> Contrast:
        caption_of_pair = torch.from_numpy(batch.caption_of_pair).to(self.device)
        kinds = caption_of_pair if recipe.mask_same_caption else torch.arange(len(image), device=self.device)
        return Contrast(image, captions.index_select(0, caption_of_pair), self.heads.log_scale.exp(), self.bias, kinds)

    def _loss(self, batch: Batch, contrast: Contrast, recipe: Recipe) -> Tensor:
        """Also carries each block's gradient back, unless gradients are off."""
        weights = self.weights[batch.rows] / len(batch.rows)
        total = torch.zeros((), device=self.device)
        for block in contrast.blocks(self.group.share(len(weights))):
            loss = contrast.pair_losses(recipe.loss, block) @ weights[block]
            if loss.requires_grad:
                self.loss_scale.backward(loss)
            total += loss.detach()
        self.group.all_reduce(total)
        return total


def _micro_batches(rows: np.ndarray, size: int) -> list[np.ndarray]:
    """The short micro-batch comes first, so that the one which is computed only once is a whole one."""
    return [rows[max(0, stop - size) : stop] for stop in reversed(range(len(rows), 0, -size))]


def gradient_of(tensor: Tensor) -> Tensor:
    """Zero where this process had no share, or where the loss has no use for the tensor, as InfoNCE for the bias."""
    if tensor.grad is None:
        tensor.grad = torch.zeros_like(tensor)
    return tensor.grad
