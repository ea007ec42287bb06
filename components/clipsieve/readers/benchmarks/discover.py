"""Finds the data sets under `evaluate.path`, by their files and folders."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from clipsieve.errors import UserError
from clipsieve.io.files import is_litter
from clipsieve.io.images import may_be_image
from clipsieve.io.tables import TABLES
from clipsieve.readers.fields import USUAL_NAMES
from clipsieve.readers.formats import FORMATS, folders, table
from clipsieve.readers.labels import CLASS_LIST, TEMPLATES_FILE
from clipsieve.readers.records import Dataset
from clipsieve.readers.splits import split_named


def discover(path: Path, named: bool = True) -> Iterator[tuple[Path, Dataset]]:
    """`path` is one benchmark, or a folder of them. A folder that is neither is an error, never passed over."""
    if open_dataset := _opener(path):
        yield path, open_dataset()
        return
    subfolders = list(filter(Path.is_dir, _inside(path)))
    images = (file for folder in subfolders for file in _inside(folder) if file.is_file() and may_be_image(file.name))
    # Deeper down, unmarked folders of images could as well be one class's patients as one benchmark's classes.
    if named and not any(map(_opener, subfolders)) and any(images):
        yield path, folders.open_dataset(path)
        return
    tables = [file for file in _tables(path) if table.read_header(file).column(*USUAL_NAMES["image"])]
    others = [file for file in _inside(path) if file.is_file() and not table.is_dataset(file) and _opener(file)]
    if not (children := sorted([*subfolders, *tables, *others])):
        raise UserError(
            f"{path} is not a benchmark; evaluate.path takes clip_benchmark's layout, a MedMNIST .npz, "
            "a table with image and label columns, images in test/CLASS/, or a folder of any of those"
        )
    for child in children:
        yield from discover(child, named=False)


def _opener(path: Path) -> Callable[[], Dataset] | None:
    """How to open `path`, if it is plainly one benchmark."""
    for known in FORMATS.values():
        if known.dataset and known.is_dataset(path):
            return partial(known.dataset, path)
    tables, subfolders = _tables(path), list(filter(Path.is_dir, _inside(path)))
    split_folders = [folder for folder in subfolders if split_named(folder.name)]
    if by_split := [*(file for file in tables if split_named(file.name)), *chain(*map(_tables, split_folders))]:
        return partial(table.open_dataset, path, *by_split)
    # A class may be called `train`, so only a test folder marks a benchmark.
    if any(split_named(folder.name) == "test" and not _opener(folder) for folder in subfolders) and not tables:
        return partial(folders.open_dataset, path)
    if any(path.glob("*.npz")) or any(map(_opener, subfolders)):
        return None
    if len(tables) > 1:
        raise UserError(
            f"{path} has {len(tables)} tables; name one in evaluate.path, or call it test{tables[0].suffix}"
        )
    if tables:
        return partial(table.open_dataset, path, *tables)
    has_wording = (path / CLASS_LIST).is_file() or (path / TEMPLATES_FILE).is_file()
    return partial(folders.open_dataset, path) if has_wording else None


def _inside(path: Path) -> list[Path]:
    return sorted(child for child in path.iterdir() if not is_litter(child.name)) if path.is_dir() else []


def _tables(folder: Path) -> list[Path]:
    return [file for file in _inside(folder) if file.suffix.lower() in TABLES]
