"""MedMNIST's `.npz` files: `test_images` and `test_labels`, and the same for `train` and `val`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from clipsieve.errors import UserError
from clipsieve.io.arrays import array_names, array_shape, load_array, read_array
from clipsieve.io.files import Digest, File, locate
from clipsieve.io.images import as_png
from clipsieve.io.limits import MAX_PIXELS
from clipsieve.readers.catalog import catalog
from clipsieve.readers.labels import caption_for, flagged_labels, read_classes, read_templates, with_class_names
from clipsieve.readers.listing import Found, Listing
from clipsieve.readers.pairs import Shard
from clipsieve.readers.records import Dataset, Record, Task, existing
from clipsieve.readers.splits import SplitFilter, report_left_out
from clipsieve.settings.inputs import Source
from clipsieve.store.artifacts import key_of

ROWS_PER_SHARD = 4096


@dataclass(frozen=True)
class ArraySplit:
    """A locator is a row."""

    file: File
    name: str

    def identity(self, digest: Digest) -> str:
        return key_of(self.file.identity(digest), self.name)

    def checked_rows(self) -> range:
        file, split = self.file, self.name
        images, labels = array_shape(file, f"{split}_images"), array_shape(file, f"{split}_labels")
        if len(images) < 3 or images[3:] not in ((), (1,), (3,), (4,)) or not 0 < images[1] * images[2] <= MAX_PIXELS:
            raise UserError(f"{split}_images in {file.name} has the shape {images}; give 2D images, N×H×W or N×H×W×3")
        if images[:1] != labels[:1]:
            raise UserError(
                f"{file.name} has {images[0]} {split} images, but labels of shape {labels}; give each a row"
            )
        return range(images[0])

    def records(self, rows: range | None = None) -> Iterator[Record]:
        rows, file = rows or self.checked_rows(), self.file.name
        labels = load_array(self.file, f"{self.name}_labels")
        for row in rows:
            name = f"{self.name}/{row}"
            yield Record(
                name, labels=_labels(labels[row]), split=self.name, origin=f"{name} in {file}", locator=str(row)
            )

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        pixels = load_array(self.file, f"{self.name}_images")
        return (as_png(pixels[int(row)]) for row in locators)


@dataclass(frozen=True)
class ArrayShard(Shard):
    split: ArraySplit
    rows: range
    source: Source
    # Flags such as −1, or booleans for class numbers. Older versions stored other captions for those.
    has_odd_labels: bool

    @property
    def name(self) -> str:
        return f"{self.split.file.name} ({self.split.name}, from row {self.rows[0]})"

    def identity(self, digest: Digest) -> str:
        rows = f"{self.split.name} {self.rows}{' relabelled' * self.has_odd_labels}"
        return f"{self.split.file.identity(digest)} {rows}{self.source.reading()}"

    @property
    def may_have_groups(self) -> bool:
        return False

    def count(self) -> int:
        return len(self.rows)

    def records(self) -> Iterator[Record]:
        pixels = load_array(self.split.file, f"{self.split.name}_images")
        for row, record in zip(self.rows, self.split.records(self.rows), strict=True):
            record.image, record.pixels = as_png(pixels[row]), pixels[row].tobytes()
            yield record

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        return self.split.images(locators)


def open_shards(listing: Listing) -> Found | None:
    shards: list[Shard] = []
    files = [
        file for file in listing.with_suffix(".npz") if any(name.endswith("_images") for name in array_names(file))
    ]
    for file in files:
        present, published = _splits_in(file), catalog().get(published_name(file.address))
        splits, earlier = SplitFilter(listing.source, listing.role, present), len(shards)
        source = with_class_names(listing.source, file, published=published.classes if published else None)
        source = source.with_splits(splits.wanted)
        if published and not source.templates:
            source = source.model_copy(update={"templates": tuple(published.templates)})
        for name in filter(splits.keeps, present):
            split = ArraySplit(file, name)
            rows, labels = split.checked_rows(), read_array(file, f"{name}_labels")
            for classes in np.unique(labels, axis=0):
                caption_for(_labels(classes), b"", source)  # refuses a class without a name now, not in mid-run
            for start in rows[::ROWS_PER_SHARD]:
                part = slice(start, start + ROWS_PER_SHARD)
                is_odd = labels.dtype == bool if labels[0].size == 1 else not np.isin(labels[part], (0, 1)).all()
                shards.append(ArrayShard(split, rows[part], source, is_odd))
        if len(shards) == earlier:
            report_left_out(splits.left_out, listing.role, file.name, "array", kept=False)
    return Found("MedMNIST", shards, has_pairs=bool(shards)) if files else None


def is_dataset(path: Path) -> bool:
    return path.is_file() and path.suffix == ".npz"


def open_dataset(path: Path) -> Dataset:
    file = locate(existing(path))
    task: Task = "multilabel" if prod(array_shape(file, "test_labels")[1:]) > 1 else "classification"
    splits = {name: ArraySplit(file, name) for name in ("test", *_splits_in(file))}
    if len({published_name(other.name) for other in path.parent.glob("*.npz")}) > 1:
        return Dataset(task, splits)  # class names in this folder could be any set's
    return Dataset(task, splits, read_classes(path.parent), read_templates(path.parent))


def published_name(path: str) -> str:
    """`pathmnist` for `data/pathmnist_224.npz`."""
    return re.sub(r"(_\d+)?\.npz$", "", path.rpartition("/")[2].lower())


def _splits_in(file: File) -> list[str]:
    return [split for split in ("train", "val", "test") if f"{split}_images" in array_names(file)]


def _labels(row: np.ndarray) -> list[str]:
    """A row of labels is one class number, or a flag for each class."""
    return [f"{row.item():.16g}"] if row.size == 1 else flagged_labels(row)
