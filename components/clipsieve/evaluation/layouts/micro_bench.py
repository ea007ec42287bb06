"""Micro-Bench (uBench): many microscopy sets in one series of Arrow streams, told apart by the column `dataset`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from clipsieve.errors import UserError
from clipsieve.evaluation.benchmark import Contents, Example, MissingFiles
from clipsieve.io.files import Digest
from clipsieve.store.artifacts import key_of


def open_micro_bench(folder: Path, subset: str, positive: str | None = None) -> Contents:
    """With `positive`, the task is to tell that class from all the others."""
    files = sorted(folder.glob("perception/*/ubench-test-*-of-*.arrow"))
    if not files or len(files) != int(files[0].stem.rpartition("-")[2]):
        raise MissingFiles(f"{folder} lacks some of Micro-Bench's Arrow files; restore them")
    split = ArrowSplit(files, subset, positive)
    if (positive and positive not in split.label_names) or not split.label_names:
        raise UserError(f"{folder} has no {positive or 'labelled'} images of {subset}; fetch it again")
    classes = [] if positive else [name.replace("_", " ") for name in split.label_names]
    return Contents("classification", {"test": split}, classes)


@dataclass(frozen=True)
class ArrowSplit:
    files: Sequence[Path]
    subset: str
    positive: str | None

    def identity(self, digest: Digest) -> str:
        return key_of([digest(file) for file in self.files], self.subset, self.positive)

    @cached_property
    def label_names(self) -> list[str]:
        return sorted({label for _, label in self._labelled_rows})

    def examples(self) -> Iterator[Example]:
        for row, name in self._labelled_rows:
            label = int(name == self.positive) if self.positive else self.label_names.index(name)
            yield Example(self._table["image_id"][row].as_py(), str(row), [label])

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        return (self._table["image"][int(row)]["bytes"].as_py() for row in locators)

    @cached_property
    def _labelled_rows(self) -> list[tuple[int, str]]:
        rows = pc.indices_nonzero(pc.equal(self._table["dataset"], self.subset)).to_pylist()
        return [(row, self._table["label_name"][row].as_py().lower()) for row in rows]

    @cached_property
    def _table(self) -> pa.Table:
        """Mapped, so only the rows that are used are read."""
        try:
            tables = [pa.ipc.open_stream(pa.memory_map(str(file))).read_all() for file in self.files]
            return pa.concat_tables(it.select(["image_id", "image", "label_name", "dataset"]) for it in tables)
        except (pa.ArrowInvalid, OSError, KeyError) as error:
            raise UserError(f"the files in {self.files[0].parent} cannot be read ({error}); fetch them again") from None
