"""Micro-Bench (uBench): many microscopy sets in one series of Arrow streams, told apart by the column `dataset`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from clipsieve.errors import UserError
from clipsieve.io.files import Digest
from clipsieve.readers.records import Dataset, MissingFiles, Record
from clipsieve.store.artifacts import key_of


def open_dataset(folder: Path, subset: str, positive: str | None = None) -> Dataset:
    """With `positive`, the task is to tell that class from all the others."""
    files = sorted(folder.glob("perception/*/ubench-test-*-of-*.arrow"))
    if not files or len(files) != int(files[0].stem.rpartition("-")[2]):
        raise MissingFiles(f"{folder} lacks some of Micro-Bench's Arrow files; restore them")
    split = ArrowSplit(files, subset, positive)
    names = sorted(set(split.labels.values()))
    if (positive and positive not in names) or not names:
        raise UserError(f"{folder} has no {positive or 'labelled'} images of {subset}; fetch it again")
    return Dataset("classification", {"test": split}, [] if positive else [name.replace("_", " ") for name in names])


@dataclass(frozen=True)
class ArrowSplit:
    """A locator is a row of the whole series."""

    files: Sequence[Path]
    subset: str
    positive: str | None

    def identity(self, digest: Digest) -> str:
        return key_of([digest(file) for file in self.files], self.subset, self.positive)

    def records(self) -> Iterator[Record]:
        names = sorted(set(self.labels.values()))
        for row, name in self.labels.items():
            label = int(name == self.positive) if self.positive else names.index(name)
            image, origin = self._table["image_id"][row].as_py(), f"row {row + 1:,} of {self.files[0].parent}"
            yield Record(image, labels=[str(label)], split="test", origin=origin, locator=str(row))

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        return (self._table["image"][int(row)]["bytes"].as_py() for row in locators)

    @cached_property
    def labels(self) -> dict[int, str]:
        """The class of each row of the subset."""
        rows = [row for row, subset in enumerate(self._table["dataset"].to_pylist()) if subset == self.subset]
        return {row: self._table["label_name"][row].as_py().lower() for row in rows}

    @cached_property
    def _table(self) -> Any:
        """Mapped, so only the rows that are used are read."""
        import pyarrow as pa

        try:
            tables = [pa.ipc.open_stream(pa.memory_map(str(file))).read_all() for file in self.files]
            return pa.concat_tables(table.select(["image_id", "image", "label_name", "dataset"]) for table in tables)
        except (pa.ArrowInvalid, OSError, KeyError) as error:
            raise UserError(f"the files in {self.files[0].parent} cannot be read ({error}); fetch them again") from None
