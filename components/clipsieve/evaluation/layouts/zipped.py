"""Published sets whose images stay in their zip file: Flickr and MSCOCO, WinoGAViL, and LC25000."""

import ast
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import pyarrow.csv

from clipsieve.errors import UserError
from clipsieve.evaluation.benchmark import Contents, Example, MissingFiles
from clipsieve.io.files import Digest
from clipsieve.store.artifacts import key_of

LC25000_FOLDERS = ("colon_aca", "colon_n", "lung_aca", "lung_n", "lung_scc")

Rows = list[dict[str, str]]


@dataclass(frozen=True)
class ZipSplit:
    archive: Path
    table: Path | None
    read: Callable[[Rows, Sequence[PurePosixPath]], Iterator[Example]]  # from the table's rows and the zip's members

    def identity(self, digest: Digest) -> str:
        return key_of(digest(self.archive), self.table and digest(self.table))

    def examples(self) -> Iterator[Example]:
        try:
            with zipfile.ZipFile(self.archive) as archive:
                members = sorted(PurePosixPath(it.filename) for it in archive.infolist() if not it.is_dir())
            options = pyarrow.csv.ParseOptions(newlines_in_values=True)
            rows = pyarrow.csv.read_csv(self.table, parse_options=options).to_pylist() if self.table else []
            yield from self.read(rows, [it for it in members if not it.name.startswith(".")])
        except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
            raise UserError(
                f"{self.archive.parent} is not as published ({type(error).__name__}); fetch it again"
            ) from None

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        try:
            with zipfile.ZipFile(self.archive) as archive:
                yield from map(archive.read, locators)
        except (zipfile.BadZipFile, zlib.error) as error:
            raise UserError(f"{self.archive} is damaged ({error}); fetch it again") from None


def open_captioned_zip(folder: Path) -> Contents:
    return Contents("retrieval", {"test": ZipSplit(_only(folder, "*.zip"), _only(folder, "*.csv"), _captioned)})


def open_winogavil(folder: Path) -> Contents:
    return Contents("association", {"test": ZipSplit(_only(folder, "*.zip"), _only(folder, "*.csv"), _candidates)})


def open_lc25000(folder: Path) -> Contents:
    """It has no official split, and its images are turned copies of fewer tiles, so all of it is test data."""
    return Contents("classification", {"test": ZipSplit(_only(folder, "*.zip"), None, _tiles)})


def _captioned(rows: Rows, members: Sequence[PurePosixPath]) -> Iterator[Example]:
    by_name = {it.name: str(it) for it in members}
    return (Example(row["filename"], by_name[row["filename"]], captions=ast.literal_eval(row["raw"])) for row in rows)


def _candidates(rows: Rows, members: Sequence[PurePosixPath]) -> Iterator[Example]:
    """An example for each candidate of each puzzle. The true associations have the label 0, the others none."""
    by_stem = {it.stem: str(it) for it in members}
    for puzzle, row in enumerate(rows):
        cue, associations = row["cue"].lower(), ast.literal_eval(row["associations"])
        prompt = f"{'An' if cue.startswith(tuple('aeiou')) else 'A'} {cue}"
        for name in ast.literal_eval(row["candidates"]):
            yield Example(name, by_stem[name], [0] if name in associations else [], [prompt], puzzle)


def _tiles(_: Rows, members: Sequence[PurePosixPath]) -> Iterator[Example]:
    for it in members:
        if it.parent.name in LC25000_FOLDERS and it.suffix == ".jpeg":
            yield Example(it.name, str(it), [LC25000_FOLDERS.index(it.parent.name)])


def _only(folder: Path, pattern: str) -> Path:
    match sorted(folder.glob(pattern)):
        case [file]:
            return file
        case []:
            raise MissingFiles(f"{folder} has no {pattern} file; restore it")
        case files:
            raise UserError(f"{folder} has {' and '.join(it.name for it in files)}; keep only the published one")
