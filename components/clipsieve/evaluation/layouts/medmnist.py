"""MedMNIST's layout: one `.npz` with `test_images` and `test_labels`, and the same for `train` and `val`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from clipsieve.evaluation.benchmark import Contents, Example, Task, existing
from clipsieve.evaluation.layouts.wording import read_classes, read_templates
from clipsieve.io.arrays import array_names, array_shape, load_array
from clipsieve.io.files import Digest, File, locate
from clipsieve.io.images import as_png
from clipsieve.readers.medmnist import checked_count, published_name
from clipsieve.store.artifacts import key_of


def open_medmnist(path: Path) -> Contents:
    file = locate(existing(path))
    task: Task = "multilabel" if prod(array_shape(file, "test_labels")[1:]) > 1 else "classification"
    others = [name for name in ("train", "val") if f"{name}_images" in array_names(file)]
    splits = {name: ArraySplit(file, name) for name in ("test", *others)}
    if len({published_name(it.name) for it in path.parent.glob("*.npz")}) > 1:  # class names here could be any set's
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
        checked_count(self.file, self.name)
        labels = load_array(self.file, f"{self.name}_labels")
        for row, answer in enumerate(map(np.ravel, labels)):
            places = np.flatnonzero(answer == 1) if len(answer) > 1 else answer.astype(int)
            yield Example(f"{self.name}/{row}", str(row), places.tolist())

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        pixels = load_array(self.file, f"{self.name}_images")
        return (as_png(pixels[int(row)]) for row in locators)
