"""MedMNIST's `.npz` files: `SPLIT_images` and `SPLIT_labels`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from clipsieve.errors import UserError
from clipsieve.io.arrays import array_names, array_shape, load_array, read_array
from clipsieve.io.files import Digest, File
from clipsieve.io.images import as_png
from clipsieve.io.limits import MAX_PIXELS
from clipsieve.readers.labels import caption_for, with_class_list, with_class_names
from clipsieve.readers.pairs import Pair, Shard, Skipped, content_uid, make_pair
from clipsieve.readers.splits import report_left_out, split_filter
from clipsieve.settings.source import Source

ROWS_PER_SHARD = 4096
NO_LABEL = "no finding"


@dataclass(frozen=True)
class ArrayShard:
    file: File
    split: str
    rows: range
    source: Source
    embedded = False

    @property
    def name(self) -> str:
        return f"{self.file.name} ({self.split}, from row {self.rows[0]})"

    def identity(self, digest: Digest) -> str:
        return f"{self.file.identity(digest)} {self.split} {self.rows}{self.source.reading()}"

    def count(self) -> int:
        return len(self.rows)

    def read(self) -> Iterator[Pair | Skipped]:
        images, labels = (load_array(self.file, f"{self.split}_{name}") for name in ("images", "labels"))
        for row in self.rows:
            pixels = images[row].tobytes()  # a PNG's bytes would vary with zlib's version
            caption = caption_for(_label(labels[row].ravel()), pixels, self.source)
            yield make_pair(f"{self.split}/{row}", content_uid(pixels, caption), caption, as_png(images[row]), str(row))

    def fetch(self, locators: Sequence[str]) -> list[bytes]:
        return [as_png(load_array(self.file, f"{self.split}_images")[int(row)]) for row in locators]


def holds_images(file: File) -> bool:
    return any(name.endswith("_images") for name in array_names(file))


def medmnist_shards(file: File, source: Source, role: str) -> list[Shard]:
    present = [split for split in ("train", "val", "test") if f"{split}_images" in array_names(file)]
    splits, source = split_filter(source, role, present), _with_published_wording(with_class_list(source, file), file)
    shards: list[Shard] = []
    for split in filter(splits.keeps, present):
        rows = range(checked_count(file, split))
        for classes in np.unique(read_array(file, f"{split}_labels"), axis=0):
            caption_for(_label(classes.ravel()), b"", source)  # refuses a class without a name now, not in mid-run
        shards += [ArrayShard(file, split, rows[it : it + ROWS_PER_SHARD], source) for it in rows[::ROWS_PER_SHARD]]
    if not shards:
        report_left_out(splits.left_out, role, file.name, "array", kept=False)
    return shards


def published_name(path: str) -> str:
    """`pathmnist` for `data/pathmnist_224.npz`."""
    return re.sub(r"(_\d+)?\.npz$", "", path.rpartition("/")[2].lower())


def _label(classes: np.ndarray) -> str:
    """One class number, or a flag for each class."""
    return str(classes[0]) if len(classes) == 1 else "|".join(map(str, np.flatnonzero(classes))) or NO_LABEL


def checked_count(file: File, split: str) -> int:
    images, labels = (array_shape(file, f"{split}_{name}") for name in ("images", "labels"))
    if len(images) < 3 or images[3:] not in ((), (1,), (3,), (4,)) or not 0 < images[1] * images[2] <= MAX_PIXELS:
        raise UserError(f"{split}_images in {file.name} has the shape {images}; give 2D images, N×H×W or N×H×W×3")
    if images[:1] != labels[:1]:
        raise UserError(f"{file.name} has {images[0]} {split} images, but labels of shape {labels}; give each a row")
    return images[0]


def _with_published_wording(source: Source, file: File) -> Source:
    from clipsieve.readers.catalog import catalog

    entry = catalog().get(published_name(file.address))
    if entry is None:
        return source
    return with_class_names(source, entry.classes).model_copy(
        update={"templates": source.templates or tuple(entry.templates)}
    )
