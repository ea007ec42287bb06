"""MedMNIST's layout: one `.npz` with `test_images` and `test_labels`, and the same for `train` and `val`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from clipsieve.benchmarks.benchmark import Contents, Example, Task, existing
from clipsieve.benchmarks.layouts.wording import read_classes, read_templates
from clipsieve.data.arrays import array_names, array_shape, load_array
from clipsieve.data.files import File, locate
from clipsieve.data.images import as_png
from clipsieve.data.pairs import Digest
from clipsieve.errors import UserError
from clipsieve.pipeline.store import key_of


def set_name(file: Path) -> str:
    """`retinamnist_224.npz` is `retinamnist`."""
    name, _, side = file.stem.rpartition("_")
    return name if side in ("64", "128", "224") else file.stem


def open_medmnist(path: Path) -> Contents:
    file = locate(existing(path))
    task: Task = "multilabel" if prod(array_shape(file, "test_labels")[1:]) > 1 else "classification"
    others = [name for name in ("train", "val") if f"{name}_images" in array_names(file)]
    splits = {name: ArraySplit(file, name) for name in ("test", *others)}
    if len({set_name(it) for it in path.parent.glob("*.npz")}) > 1:  # class names here could be any set's
        return Contents(task, splits)
    return Contents(task, splits, read_classes(path.parent), read_templates(path.parent))


@dataclass(frozen=True)
class ArraySplit:
    file: File
    name: str

    def identity(self, digest: Digest) -> str:
        return key_of(self.file.identity(digest), self.name)

    def examples(self) -> Iterator[Example]:
        """Labels are N or N × 1 for one class each, and otherwise N × classes of zeros and ones."""
        labels, shape = load_array(self.file, f"{self.name}_labels"), array_shape(self.file, f"{self.name}_images")
        if len(shape) < 3 or shape[3:] not in ((), (1,), (3,)) or labels.shape[:1] != shape[:1]:
            raise UserError(
                f"{self.file.name} has {self.name} images of shape {shape} and labels of shape {labels.shape}; "
                "give N × H × W or N × H × W × 3 images, and N rows of labels"
            )
        for row, answer in enumerate(map(np.ravel, labels)):
            places = np.flatnonzero(answer == 1) if len(answer) > 1 else answer.astype(int)
            yield Example(f"{self.name}/{row}", str(row), places.tolist())

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        pixels = load_array(self.file, f"{self.name}_images")
        return (as_png(pixels[int(row)]) for row in locators)
