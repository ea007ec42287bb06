"""MedMNIST's layout: one `.npz` with `test_images` and `test_labels`, and the same for `train` and `val`."""

import io
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO

import numpy as np
from PIL import Image

from clipsieve.benchmarks.benchmark import Contents, Digest, Example, Task, existing
from clipsieve.benchmarks.layouts.wording import read_classes, read_templates
from clipsieve.errors import UserError
from clipsieve.pipeline.store import key_of


def set_name(file: Path) -> str:
    """`retinamnist_224.npz` is `retinamnist`."""
    name, _, side = file.stem.rpartition("_")
    return name if side in ("64", "128", "224") else file.stem


def open_medmnist(file: Path) -> Contents:
    test = ArraySplit(existing(file), "test")
    task: Task = "multilabel" if test.labels().shape[1] > 1 else "classification"
    with zipfile.ZipFile(file) as archive:
        others = {
            name: ArraySplit(file, name) for name in ("train", "val") if f"{name}_images.npy" in archive.namelist()
        }
    splits = {"test": test} | others
    if len({set_name(it) for it in file.parent.glob("*.npz")}) > 1:  # class names here could be any set's
        return Contents(task, splits)
    return Contents(task, splits, read_classes(file.parent), read_templates(file.parent))


@dataclass(frozen=True)
class ArraySplit:
    file: Path
    name: str

    def identity(self, digest: Digest) -> str:
        return key_of(digest(self.file), self.name)

    def labels(self) -> np.ndarray:
        """Images × 1 for one label each, or images × classes of zeros and ones."""
        with self._member("labels") as stream:
            labels = np.lib.format.read_array(stream)
        return labels if labels.ndim == 2 else labels[:, None]

    def examples(self) -> Iterator[Example]:
        labels = self.labels()
        if len(labels) != len(self._pixels):
            raise UserError(f"{self.file} has {len(labels)} {self.name} labels for {len(self._pixels)} images; mend it")
        for row, answer in enumerate(labels):
            places = np.flatnonzero(answer == 1) if len(answer) > 1 else answer.astype(int)
            yield Example(f"{self.name}/{row}", str(row), places.tolist())

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        for locator in locators:
            file = io.BytesIO()
            Image.fromarray(self._pixels[int(locator)]).save(file, "PNG", compress_level=0)
            yield file.getvalue()

    @cached_property
    def _pixels(self) -> np.ndarray:
        """Unpacked to a temporary file and mapped: at 224 pixels, one split can be 13 GB."""
        with self._member("images") as stream, NamedTemporaryFile() as unpacked:
            shutil.copyfileobj(stream, unpacked)
            unpacked.flush()
            pixels: np.ndarray = np.load(unpacked.name, mmap_mode="r")
        if pixels.dtype != np.uint8 or pixels.ndim < 3 or pixels.shape[3:] not in ((), (3,)):
            raise UserError(
                f"{self.name}_images in {self.file} are {pixels.dtype} of shape {pixels.shape}; "
                "they should be uint8, N × H × W or N × H × W × 3"
            )
        return pixels

    @contextmanager
    def _member(self, part: str) -> Iterator[IO[bytes]]:
        try:
            with zipfile.ZipFile(self.file) as archive, archive.open(f"{self.name}_{part}.npy") as stream:
                yield stream
        except KeyError:
            raise UserError(f"{self.file} has no array {self.name}_{part}; use MedMNIST's layout") from None
        except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
            raise UserError(f"{self.file} cannot be read ({error}); fetch or save it again") from None
