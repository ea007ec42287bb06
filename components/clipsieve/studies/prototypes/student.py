"""The small model by which a few hundred pairs are judged: a timm image backbone that had no part in choosing them,
frozen text embeddings, and a new projection on each."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import timm
import torch
from torch import Tensor, nn

from clipsieve.errors import UserError
from clipsieve.features.stored import hash64
from clipsieve.hardware import best_device, compute_dtype
from clipsieve.io.images import decode_image
from clipsieve.io.prefetch import map_ahead
from clipsieve.methods.heads import Heads
from clipsieve.models.convolutions import unstride_pointwise_convolutions
from clipsieve.training.heads import StoredTower
from clipsieve.training.learner import Learner, Tower
from clipsieve.training.loop import fit
from clipsieve.training.recipe import Recipe

LEARNING_RATE = 1e-4
LOGIT_SCALE = 10
# So few pairs span little of the backbone's space. In the rest, a projection keeps its start, which is pure noise.
INITIAL_WEIGHT = 1e-4


@dataclass(frozen=True)
class Student:
    """Both sides are centred on the training pairs before they enter `heads`."""

    backbone: "Backbone"
    image_mean: Tensor
    text_mean: Tensor
    heads: Heads

    def features(self, images: Sequence[bytes], text: Tensor) -> tuple[Tensor, Tensor]:
        return self.backbone.features(images) - self.image_mean, text - self.text_mean


class Backbone:
    """A timm network, always in evaluation mode. An image's features are computed once."""

    def __init__(self, network: nn.Module, precision: str) -> None:
        self.device, self._precision = best_device(), precision
        self.network = network.eval().to(self.device).to(memory_format=torch.channels_last)
        if self.device.type == "cpu":
            unstride_pointwise_convolutions(self.network)
        self.batch_size = 128 if self.device.type == "cuda" else 8
        self._transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        self._known: dict[int, Tensor] = {}

    @staticmethod
    def load(name: str, precision: str) -> "Backbone":
        try:
            return Backbone(timm.create_model(name, pretrained=True, num_classes=0), precision)
        except (RuntimeError, OSError, ValueError) as error:
            raise UserError(f"timm cannot load {name} ({str(error)[:200]}); check --backbone") from None

    def copy(self) -> "Backbone":
        return Backbone(copy.deepcopy(self.network), self._precision)

    def pixels(self, images: Sequence[bytes]) -> Tensor:
        return torch.stack(list(map_ahead(lambda file: self._transform(decode_image(file)), images, len(images))))

    def forward(self, pixels: Tensor) -> Tensor:
        dtype = compute_dtype(self._precision, self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            return self.network(pixels.to(self.device, memory_format=torch.channels_last)).float()

    @torch.no_grad()
    def features(self, images: Sequence[bytes]) -> Tensor:
        keys = [hash64(file) for file in images]
        new = [(key, file) for key, file in dict(zip(keys, images, strict=True)).items() if key not in self._known]
        for start in range(0, len(new), self.batch_size):
            new_keys, files = zip(*new[start : start + self.batch_size], strict=True)
            self._known.update(zip(new_keys, self.forward(self.pixels(files)).cpu(), strict=True))
        return torch.stack([self._known[key] for key in keys])


@dataclass(frozen=True)
class _LearningTower:
    backbone: Backbone
    images: Sequence[bytes]
    mean: Tensor
    micro_batch_size: int

    def load(self, rows: np.ndarray) -> Tensor:
        return self.backbone.pixels([self.images[row] for row in rows])

    def __call__(self, loaded: Tensor) -> Tensor:
        return self.backbone.forward(loaded) - self.mean


def train_student(
    backbone: Backbone, images: Sequence[bytes], text: Tensor, *, steps: int, seed: int, train_backbone: bool
) -> Student:
    """`text` has the unit embedding of each image's caption. `backbone` itself is left as it is."""
    image, device = backbone.features(images), backbone.device
    random, width = torch.Generator().manual_seed(seed), text.shape[1]
    projection = INITIAL_WEIGHT * torch.randn(image.shape[1], width, generator=random)
    heads = Heads(projection, torch.eye(width), torch.tensor(math.log(LOGIT_SCALE)))
    student = Student(backbone.copy() if train_backbone else backbone, image.mean(0), text.mean(0), heads)

    image_tower: Tower = StoredTower((image - student.image_mean).numpy(), device)
    if train_backbone:
        image_tower = _LearningTower(student.backbone, images, student.image_mean.to(device), backbone.batch_size)
    learner = Learner(
        heads.to(device),
        (image_tower, StoredTower((text - student.text_mean).numpy(), device)),
        np.unique(text.numpy(), axis=0, return_inverse=True)[1],
        torch.ones(len(text)),
        backbone=list(student.backbone.network.parameters()) if train_backbone else (),
    )
    fit(learner, Recipe(steps=steps, learning_rate=LEARNING_RATE, seed=seed))
    return replace(student, heads=learner.heads_now())
