"""Training the heads alone, on features that are computed at most once, and the scope `both_heads`."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from clipsieve.features.stored import ROWS_PER_GATHER, Features, hash64
from clipsieve.hardware import best_device
from clipsieve.io.large_tables import row_slices
from clipsieve.io.rows import RowFile
from clipsieve.methods.blockwise import row_type
from clipsieve.methods.heads import Heads
from clipsieve.progress import progress
from clipsieve.store.artifacts import replacing
from clipsieve.training.learner import Learner
from clipsieve.training.loop import fit
from clipsieve.training.recipe import LARGEST_BATCH, Recipe

if TYPE_CHECKING:
    from clipsieve.training.phase import Phase

IMAGES_PER_FETCH = 256


@dataclass(frozen=True)
class Gathered:
    """Stands for an array with a row for each pair of a phase. The rows are on disk, in the order that they came in."""

    file: RowFile
    places: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.places), *self.file.row.shape

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return self.file.read(self.places[rows])


Rows = np.ndarray | Gathered


@dataclass(frozen=True)
class StoredTower:
    features: Rows
    device: torch.device
    places: np.ndarray | None = None  # of each row in `features`, if that is not the row itself
    micro_batch_size: int = LARGEST_BATCH

    def load(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(self.features[rows if self.places is None else self.places[rows]])

    def __call__(self, loaded: Tensor) -> Tensor:
        return loaded.to(self.device, torch.float32)


def train_heads(
    heads: Heads, image: Tensor, text: Tensor, recipe: Recipe | None = None, weights: Tensor | None = None
) -> Heads:
    """`heads` after training on these pairs' features, on the CPU. `weights` multiply the pairs' losses."""
    recipe = recipe or Recipe.for_pairs(len(image), "both_heads")
    weights = torch.ones(len(image)) if weights is None else weights / weights.float().mean()
    learner = head_learner(heads, image.cpu().numpy(), text.cpu().numpy(), weights)
    learner.init_logit_bias(recipe)
    fit(learner, recipe)
    return learner.heads_now()


def head_learner(heads: Heads, image: Rows, text: Rows, weights: Tensor, bias: float | None = None) -> Learner:
    device = best_device()
    return Learner(heads.to(device), *stored_towers(image, text, device), weights, bias=bias)


def stored_towers(image: Rows, text: Rows, device: torch.device) -> tuple[list[StoredTower], np.ndarray]:
    """With the captions' ids. Pairs whose text features are equal have one caption, as far as the heads can tell."""
    rows = (row for part in row_slices(text.shape[0], ROWS_PER_GATHER) for row in text[part])
    caption_ids = np.fromiter((hash64(row.tobytes()) for row in rows), np.uint64, text.shape[0])
    return [StoredTower(image, device), StoredTower(text, device)], caption_ids


def build_learner(phase: "Phase") -> Learner:
    return head_learner(phase.heads, *gathered_features(phase), phase.weights, phase.logit_bias)


def gathered_features(phase: "Phase") -> tuple[Gathered, Gathered]:
    """All features in two files, written once, as they enter the heads that learn."""
    places_file = phase.scratch / "places.npy"  # written last
    with FileLock(phase.scratch / "gather.lock"):
        if not places_file.is_file():
            _gather(phase, places_file)
    places = np.load(places_file)
    return Gathered(RowFile(phase.scratch, "image"), places), Gathered(RowFile(phase.scratch, "text"), places)


def _gather(phase: "Phase", places_file: Path) -> None:
    total = sum(map(len, phase.pairs.values()))
    places, done = np.empty(total, row_type(total)), 0
    with (
        progress("gather features", total, "pairs") as advance,
        (phase.scratch / "image.npy").open("wb") as images,
        (phase.scratch / "text.npy").open("wb") as texts,
    ):
        for rows, features in _feature_chunks(phase):
            for file, values in zip((images, texts), features, strict=True):
                if not done:
                    header = {"descr": "<f4", "fortran_order": False, "shape": (total, values.shape[1])}
                    np.lib.format.write_array_header_1_0(file, header)
                file.write(values.float().numpy().tobytes())
                file.flush()
            places[rows] = np.arange(done, done := done + len(rows))
            advance(len(rows))
        for file in (images, texts):
            os.fsync(file.fileno())
    with replacing(places_file) as draft, draft.open("wb") as file:
        np.save(file, places)


def _feature_chunks(phase: "Phase") -> Iterator[tuple[np.ndarray, tuple[Tensor, Tensor]]]:
    from clipsieve.models.encoder import Encoder  # open_clip takes seconds to import, and `train_heads` needs none

    encoder = None
    for name, part in phase.pairs.items():
        if isinstance(part, Features):
            heads = part.heads.fixed()
            for rows in np.array_split(part.as_stored(), math.ceil(len(part) / ROWS_PER_GATHER)):
                yield phase.rows[name][rows], heads.embed(*part.take(rows)) if phase.scope.anchored else part.take(rows)
        else:
            encoder = encoder or Encoder(
                phase.model.folder, phase.settings.precision, long_captions=phase.long_captions
            )
            for rows in np.array_split(np.arange(len(part)), math.ceil(len(part) / IMAGES_PER_FETCH)):
                features = encoder.image_files(part.images(rows)), encoder.captions(part.captions(rows))
                yield phase.rows[name][rows], encoder.heads.embed(*features) if phase.past_heads else features
