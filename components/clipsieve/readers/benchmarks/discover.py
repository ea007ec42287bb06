"""Finds the data sets under `evaluate.path`, by their files and folders."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from clipsieve.errors import UserError
from clipsieve.io.files import is_litter
from clipsieve.io.images import is_dicom, may_be_image
from clipsieve.io.tables import TABLES
from clipsieve.readers.columns import columns_of_examples
from clipsieve.readers.fields import USUAL_NAMES, names_for
from clipsieve.readers.formats import FORMATS, folders, table_dataset
from clipsieve.readers.labels import CLASS_LIST, TEMPLATES_FILE
from clipsieve.readers.records import Dataset
from clipsieve.readers.splits import has_twin, split_named
from clipsieve.settings.inputs import Source

Opener = Callable[[Source], Dataset]


def discover(path: Path, source: Source, named: bool = True) -> Iterator[tuple[Path, Dataset]]:
    """`path` is one benchmark, or a folder of them. A folder that is neither is an error, never passed over."""
    if open_dataset := _opener(path, named):
        yield path, open_dataset(source)
        return
    subfolders = list(filter(Path.is_dir, _inside(path)))
    images = (file for folder in subfolders for file in _inside(folder) if file.is_file() and _is_image(file))
    # Deeper down, unmarked folders of images could as well be one class's patients as one benchmark's classes.
    if named and not any(map(_opener, subfolders)) and any(images):
        yield path, folders.open_dataset(path, source)
        return
    image_names = (*names_for("image", source), *USUAL_NAMES["image"])
    tables = [file for file in _tables(path) if table_dataset.read_header(file, source).column(*image_names)]
    others = [file for file in _inside(path) if file.is_file() and not table_dataset.is_dataset(file) and _opener(file)]
    if not (children := sorted([*subfolders, *tables, *others])):
        raise UserError(
            f"{path} is not a benchmark; evaluate.path takes clip_benchmark's layout, a MedMNIST .npz, "
            "a table with image and label columns, images in test/CLASS/, or a folder of any of those"
        )
    for child in children:
        yield from discover(child, source, named=False)


def _is_image(file: Path) -> bool:
    if (is_named := may_be_image(file.name)) or file.suffix:
        return is_named
    with file.open("rb") as stream:
        return is_dicom(stream.read(256))


def _opener(path: Path, named: bool = False) -> Opener | None:
    """How to open `path`, if it is plainly one benchmark."""
    for known in FORMATS.values():
        if (open_dataset := known.dataset) and known.is_dataset(path):
            return lambda source: open_dataset(path)
    if table_dataset.is_dataset(path):
        return partial(_open_tables, path, [], named)
    if not path.is_dir():
        return None
    tables, subfolders = _tables(path), list(filter(Path.is_dir, _inside(path)))
    # One word of a name counts only with a twin, since `chest_test/` beside `skin_test/` are two benchmarks.
    names = [child.name for child in _inside(path)]
    marked = [child for child in (*tables, *subfolders) if split_named(child.name) or has_twin(child.name, names)]
    if by_split := [file for child in marked for file in (_tables(child) if child.is_dir() else [child])]:
        return partial(_open_tables, path, by_split, named)
    # A class may be called `train`, so only a test folder marks a benchmark.
    if any(split == "test" and not _opener(it) for split, it in folders.split_folders(path)) and not tables:
        return partial(folders.open_dataset, path)
    if any(path.glob("*.npz")) or any(map(_opener, subfolders)):
        return None
    if len(tables) > 1:
        raise UserError(
            f"{path} has {len(tables)} tables; name one in evaluate.path, or call it test{tables[0].suffix}"
        )
    if tables:
        return partial(_open_tables, path, tables, named)
    has_wording = (path / CLASS_LIST).is_file() or (path / TEMPLATES_FILE).is_file()
    return partial(folders.open_dataset, path) if has_wording else None


def _open_tables(path: Path, files: list[Path], named: bool, source: Source) -> Dataset:
    if not named:
        source = table_dataset.settings_that_fit(source, table_dataset.read_header(files[0] if files else path, source))
    return table_dataset.open_dataset(path, *files, source=source)


def _inside(path: Path) -> list[Path]:
    return sorted(child for child in path.iterdir() if not is_litter(child.name)) if path.is_dir() else []


def _tables(folder: Path) -> list[Path]:
    """Most workbooks and JSON files beside images only describe them, so one counts only where it has no rival."""
    files = _inside(folder)
    tables = [file for file in files if file.suffix.lower() in TABLES]
    documents = (".xlsx",) if sum(map(Path.is_dir, files)) > 1 else (".xlsx", ".json")  # the folders may be classes
    return tables or [file for file in files if file.suffix.lower() in documents and _is_labelled(file)]


def _is_labelled(file: Path) -> bool:
    try:
        columns_of_examples(table_dataset.read_header(file, Source()), Source(), lambda column: False)
    except UserError:
        return False
    return True
