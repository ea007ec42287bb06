"""A folder of images for each class: `CLASS/*.png`, or `test/CLASS/*.png` beside `train` and `val`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from clipsieve.benchmarks.benchmark import Contents, Digest, Example
from clipsieve.benchmarks.layouts.labels import class_places
from clipsieve.benchmarks.layouts.wording import read_templates
from clipsieve.data.tars import IMAGE_EXTENSIONS
from clipsieve.errors import UserError
from clipsieve.pipeline.store import key_of

SPLIT_NAMES = {"test": "test", "train": "train", "val": "val", "valid": "val", "validation": "val"}


def visible(folder: Path) -> list[Path]:
    """Without what file managers and archivers leave behind."""
    return sorted(it for it in folder.iterdir() if not it.name.startswith((".", "__MACOSX")))


def is_image(path: Path) -> bool:
    return path.suffix[1:].lower() in IMAGE_EXTENSIONS


def open_class_folders(folder: Path) -> Contents:
    roots = {
        SPLIT_NAMES[it.name.lower()]: it for it in visible(folder) if it.name.lower() in SPLIT_NAMES and it.is_dir()
    }
    if roots and "test" not in roots:
        raise UserError(f"{folder} has {' and '.join(roots)} but no test folder; name the one to measure on test")
    files = {split: list(_images_under(root)) for split, root in (roots or {"test": folder}).items()}
    names = {split: [it.relative_to(roots.get(split, folder)) for it in found] for split, found in files.items()}
    if loose := [it for found in names.values() for it in found if len(it.parts) == 1]:
        raise UserError(f"{loose[0]} in {folder} is in no class's folder; move it into one")
    if not names["test"]:
        raise UserError(f"{folder} holds no test images; give it a folder of images for each class")
    classes, places = class_places((it.parts[0] for found in names.values() for it in found), folder)
    splits = {
        split: FolderSplit(roots.get(split, folder), {it.as_posix(): places[it.parts[0]] for it in found})
        for split, found in names.items()
    }
    return Contents("classification", splits, classes, read_templates(folder))


def _images_under(folder: Path) -> Iterator[Path]:
    for path in visible(folder):
        yield from _images_under(path) if path.is_dir() else filter(is_image, [path])


@dataclass(frozen=True)
class FolderSplit:
    root: Path
    labels: dict[str, int]  # by file

    def identity(self, digest: Digest) -> str:
        return key_of([(name, digest(self.root / name), label) for name, label in self.labels.items()])

    def examples(self) -> Iterator[Example]:
        return (Example(name, name, [label]) for name, label in self.labels.items())

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        return ((self.root / name).read_bytes() for name in locators)
