"""Published sets whose images stay in their zip file: Flickr and MSCOCO, WinoGAViL, and LC25000."""

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from clipsieve.errors import UserError
from clipsieve.io.archives import Member, list_members, stream_members
from clipsieve.io.files import Digest, locate
from clipsieve.io.tables import Row, read_rows
from clipsieve.readers.records import Dataset, MissingFiles, Record, Task
from clipsieve.store.artifacts import key_of

LC25000_FOLDERS = ("colon_aca", "colon_n", "lung_aca", "lung_n", "lung_scc")

Reader = Callable[[list[Row], list[PurePosixPath]], Iterator[Record]]  # from the table's rows and the zip's paths


@dataclass(frozen=True)
class ZipSplit:
    """A locator is a path in the archive."""

    archive: Path
    table: Path | None
    read: Reader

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


def open_dataset(task: Task, read: Reader, folder: Path) -> Dataset:
    """Classes are told by the folders in the zip file. The other tasks have a table beside it."""
    archive = _only(folder, "*.zip")
    return Dataset(
        task, {"test": ZipSplit(archive, None if task == "classification" else _only(folder, "*.csv"), read)}
    )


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


def _only(folder: Path, pattern: str) -> Path:
    files = sorted(folder.glob(pattern))
    if not files:
        raise MissingFiles(f"{folder} has no {pattern} file; restore it")
    if len(files) > 1:
        raise UserError(f"{folder} has {' and '.join(file.name for file in files)}; keep only the published one")
    return files[0]
