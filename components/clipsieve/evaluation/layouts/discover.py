"""Tells which layout a path has, by its files and folders."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from clipsieve.errors import UserError
from clipsieve.evaluation.benchmark import Contents
from clipsieve.evaluation.layouts.class_folders import open_class_folders
from clipsieve.evaluation.layouts.medmnist import open_medmnist
from clipsieve.evaluation.layouts.table import IMAGE_COLUMNS, open_tables, read_header, split_of
from clipsieve.evaluation.layouts.webdataset import COUNT_FILE, open_webdataset
from clipsieve.evaluation.layouts.wording import TEMPLATES_FILE
from clipsieve.io.files import is_litter
from clipsieve.io.images import may_be_image
from clipsieve.io.tables import TABLES
from clipsieve.readers.labels import CLASS_LIST
from clipsieve.readers.splits import split_named

TABLE_FILES = (*TABLES, ".json", ".txt", ".xlsx")  # when named outright; a workbook gets a message of its own

Found = tuple[Path, Callable[[], Contents]]


def discover(path: Path, named: bool = True) -> Iterator[Found]:
    """`path` is one benchmark, or a folder of them. A folder that is neither is an error, never passed over."""
    if read := _reader(path):
        yield path, read
        return
    folders = [it for it in _inside(path) if it.is_dir()]
    # Deeper down, unmarked folders of images could as well be one class's patients as one benchmark's classes.
    if named and not any(map(_reader, folders)) and any(map(_holds_images, folders)):
        yield path, partial(open_class_folders, path)
        return
    tables = [it for it in _tables(path) if read_header(it).column(*IMAGE_COLUMNS)]
    children = sorted([*folders, *tables, *(it for it in _inside(path) if it.suffix == ".npz")])
    if not children:
        raise UserError(
            f"{path} is not a benchmark; evaluate.path takes clip_benchmark's layout, a MedMNIST .npz, "
            "a table with image and label columns, images in test/CLASS/, or a folder of any of those"
        )
    for child in children:
        yield from discover(child, named=False)


def _reader(path: Path) -> Callable[[], Contents] | None:
    """How to open `path`, if it is plainly one benchmark."""
    if path.is_file() and path.suffix == ".npz":
        return partial(open_medmnist, path)
    if path.is_file():
        return partial(open_tables, path.parent, path) if path.suffix.lower() in TABLE_FILES else None
    if any(path.glob("test/*.tar")) or (path / "test" / COUNT_FILE).is_file():
        return partial(open_webdataset, path)
    tables, folders = _tables(path), [it for it in _inside(path) if it.is_dir()]
    split_folders = [it for it in folders if split_named(it.name)]
    if by_split := [it for it in (*tables, *chain(*map(_tables, split_folders))) if split_of(it, path)]:
        return partial(open_tables, path, *by_split)
    # A class may be called `train`, so only a test folder marks a benchmark.
    if any(split_named(it.name) == "test" and not _reader(it) for it in folders) and not tables:
        return partial(open_class_folders, path)
    if any(path.glob("*.npz")) or any(map(_reader, folders)):
        return None
    if len(tables) > 1:
        raise UserError(
            f"{path} has {len(tables)} tables; name one in evaluate.path, or call it test{tables[0].suffix}"
        )
    if tables:
        return partial(open_tables, path, *tables)
    has_wording = (path / CLASS_LIST).is_file() or (path / TEMPLATES_FILE).is_file()
    return partial(open_class_folders, path) if has_wording else None


def _inside(path: Path) -> list[Path]:
    return sorted(it for it in path.iterdir() if not is_litter(it.name)) if path.is_dir() else []


def _holds_images(folder: Path) -> bool:
    return any(it.is_file() and may_be_image(it.name) for it in _inside(folder))


def _tables(folder: Path) -> list[Path]:
    return [it for it in _inside(folder) if it.suffix.lower() in TABLES]
