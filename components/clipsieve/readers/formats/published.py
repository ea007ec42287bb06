"""Published sets in a layout of their own: ChestX-ray14, Micro-Bench, and those that stay in their zip file."""

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from clipsieve.errors import UserError
from clipsieve.io.archives import Member, list_members, stream_members
from clipsieve.io.files import Digest, locate
from clipsieve.io.tables import Row, read_rows
from clipsieve.readers.labels import read_lines
from clipsieve.readers.records import Dataset, MissingFiles, Record, Task, existing
from clipsieve.store.artifacts import key_of

NIH_TABLE = "Data_Entry_2017_v2020.csv"
NIH_LISTS = {"test": "test_list.txt", "train": "train_val_list.txt"}
FINDINGS = (
    *("Atelectasis", "Cardiomegaly", "Effusion", "Infiltration", "Mass", "Nodule", "Pneumonia", "Pneumothorax"),
    *("Consolidation", "Edema", "Emphysema", "Fibrosis", "Pleural_Thickening", "Hernia"),
)
LC25000_FOLDERS = ("colon_aca", "colon_n", "lung_aca", "lung_n", "lung_scc")

Reader = Callable[[list[Row], list[PurePosixPath]], Iterator[Record]]  # from the table's rows and the zip's paths


def open_chestxray14(folder: Path) -> Dataset:
    """As the NIH publishes it: `images/`, one table of findings, and a list of the images in each split."""
    existing(folder / NIH_TABLE)
    wanted = read_lines(existing(folder / NIH_LISTS["test"]))
    if absent := set(wanted) - {file.name for file in folder.glob("images/*")}:
        raise MissingFiles(
            f"{folder / 'images'} lacks {len(absent):,} test images, such as {min(absent)}; restore them"
        )
    splits = {name: FindingsSplit(folder, name) for name, file in NIH_LISTS.items() if (folder / file).is_file()}
    return Dataset("multilabel", splits)


@dataclass(frozen=True)
class FindingsSplit:
    """A locator is an image's name."""

    folder: Path
    name: str

    def identity(self, digest: Digest) -> str:
        listing = self.folder / NIH_LISTS[self.name]
        return digest(self.folder / NIH_TABLE, listing, *map(self._file, read_lines(listing)))

    def records(self) -> Iterator[Record]:
        table = self.folder / NIH_TABLE
        try:
            rows = {row["Image Index"]: row for row in read_rows(table)}
            for name in read_lines(self.folder / NIH_LISTS[self.name]):
                row = rows[name]
                findings = [finding for finding in row["Finding Labels"].split("|") if finding != "No Finding"]
                labels = [str(FINDINGS.index(finding)) for finding in findings]
                origin, patient = str(self._file(name)), row.get("Patient ID", "")
                yield Record(name, (), labels, split=self.name, group=patient, origin=origin, columns=row, locator=name)
        except (KeyError, ValueError) as error:
            raise UserError(f"{table} is not as published ({type(error).__name__}); download it again") from None

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        return (self._file(name).read_bytes() for name in locators)

    def _file(self, name: str) -> Path:
        return self.folder / "images" / name


def open_micro_bench(folder: Path, subset: str, positive: str | None = None) -> Dataset:
    """One microscopy set of the many in its Arrow streams. With `positive`, that class is told from all the others."""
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


@dataclass(frozen=True)
class ZipSplit:
    """A locator is a path in the archive."""

    read: Reader
    archive: Path
    table: Path | None = None

    def identity(self, digest: Digest) -> str:
        return key_of(digest(self.archive), self.table and digest(self.table))

    def records(self) -> Iterator[Record]:
        rows = read_rows(self.table) if self.table else []
        try:
            for record in self.read(rows, sorted(map(PurePosixPath, self._members))):
                record.split, record.origin = "test", f"{self.archive}/{record.locator}"
                yield record
        except (KeyError, ValueError, SyntaxError) as error:
            folder = self.archive.parent
            raise UserError(f"{folder} is not as published ({type(error).__name__}); fetch it again") from None

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        return stream_members([self._members[locator] for locator in locators])

    @cached_property
    def _members(self) -> dict[str, Member]:
        return {member.inner: member for member in list_members([locate(self.archive)])}


def open_zip(task: Task, read: Reader, folder: Path) -> Dataset:
    """Classes are told by the folders in the zip file. The other tasks have a table beside it."""
    found = []
    for pattern in ("*.zip",) if task == "classification" else ("*.zip", "*.csv"):
        files = sorted(folder.glob(pattern))
        if not files:
            raise MissingFiles(f"{folder} has no {pattern} file; restore it")
        if len(files) > 1:
            raise UserError(f"{folder} has {' and '.join(file.name for file in files)}; keep only the published one")
        found += files
    return Dataset(task, {"test": ZipSplit(read, *found)})


def captioned(rows: list[Row], paths: list[PurePosixPath]) -> Iterator[Record]:
    by_name = {path.name: str(path) for path in paths}
    for row in rows:
        yield Record(row["filename"], ast.literal_eval(row["raw"]), columns=row, locator=by_name[row["filename"]])


def winogavil(rows: list[Row], paths: list[PurePosixPath]) -> Iterator[Record]:
    """A record for each candidate of each puzzle. The true associations have the label 0, the others none."""
    by_stem = {path.stem: str(path) for path in paths}
    for puzzle, row in enumerate(rows):
        cue, associations = row["cue"].lower(), ast.literal_eval(row["associations"])
        prompt = f"{'An' if cue.startswith(tuple('aeiou')) else 'A'} {cue}"
        for name in ast.literal_eval(row["candidates"]):
            labels = ["0"] if name in associations else []
            yield Record(name, [prompt], labels, subgroup=puzzle, columns=row, locator=by_stem[name])


def lc25000(_: list[Row], paths: list[PurePosixPath]) -> Iterator[Record]:
    """It has no official split, and its images are turned copies of fewer tiles, so all of it is test data."""
    for path in paths:
        if path.parent.name in LC25000_FOLDERS and path.suffix == ".jpeg":
            yield Record(path.name, labels=[str(LC25000_FOLDERS.index(path.parent.name))], locator=str(path))
