"""Finds and opens the user's own benchmarks, under `evaluate.path`. Imports no torch."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.benchmarks.benchmark import Benchmark, Contents, Kind
from clipsieve.benchmarks.catalog import Entry, catalog
from clipsieve.benchmarks.layouts.class_folders import open_class_folders
from clipsieve.benchmarks.layouts.listed import SPLIT_NAMES
from clipsieve.benchmarks.layouts.medmnist import open_medmnist, set_name
from clipsieve.benchmarks.layouts.table import IMAGE_COLUMNS, open_tables, read_header, split_of
from clipsieve.benchmarks.layouts.webdataset import COUNT_FILE, open_webdataset
from clipsieve.benchmarks.layouts.wording import TEMPLATES_FILE
from clipsieve.data.files import absolute, is_litter
from clipsieve.data.images import may_be_image
from clipsieve.data.labels import CLASS_LIST, DEFAULT_TEMPLATE
from clipsieve.data.tables import TABLES
from clipsieve.errors import UserError, suggestion

if TYPE_CHECKING:
    from clipsieve.pipeline.config.evaluate import Evaluate

USUAL_METRIC = {"classification": "acc1", "multilabel": "mean_auc", "retrieval": "mean_recall_at_1"}
TABLE_FILES = (*TABLES, ".json", ".txt", ".xlsx")  # when named outright; a workbook gets a message of its own
# Well-known general sets, beyond the names of the general suite.
ALSO_GENERAL = (
    *("caltech256", "coco", "flickr8k", "flickr30k", "flowers102", "imagenet", "mscococaptions", "oxfordpets"),
    *("fer2013", "fashionmnist", "places365", "stanfordcars", "tinyimagenet", "voc2007multilabel"),
)

Found = tuple[Path, Callable[[], Contents]]


def own_benchmarks(settings: "Evaluate") -> list[Benchmark]:
    if settings.path is None:
        return []
    path = Path(absolute(str(settings.path)))
    if not path.exists():
        raise UserError(f"evaluate.path {settings.path} does not exist; check the path")
    benchmarks = [_open(place, read(), settings) for place, read in _discover(path, named=True)]
    names = [it.name for it in benchmarks]
    for key, listed in (("general", settings.general), ("domain", settings.domain)):
        if unknown := [name for name in listed if name not in names]:
            raise UserError(
                f"evaluate.{key} names {unknown[0]}, which is not in {path}; {suggestion(unknown[0], names)}"
            )
    return benchmarks


def _discover(path: Path, named: bool) -> Iterator[Found]:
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
        yield from _discover(child, named=False)


def _reader(path: Path) -> Callable[[], Contents] | None:
    """How to open `path`, if it is plainly one benchmark."""
    if path.is_file() and path.suffix == ".npz":
        return partial(open_medmnist, path)
    if path.is_file():
        return partial(open_tables, path.parent, path) if path.suffix.lower() in TABLE_FILES else None
    if any(path.glob("test/*.tar")) or (path / "test" / COUNT_FILE).is_file():
        return partial(open_webdataset, path)
    tables, folders = _tables(path), [it for it in _inside(path) if it.is_dir()]
    split_folders = [it for it in folders if it.name.lower() in SPLIT_NAMES]
    if by_split := [it for it in (*tables, *chain(*map(_tables, split_folders))) if split_of(it, path)]:
        return partial(open_tables, path, *by_split)
    if any(path.glob("*.npz")) or any(map(_reader, folders)):
        return None
    if len(tables) > 1:
        raise UserError(
            f"{path} has {len(tables)} tables; name one in evaluate.path, or call it test{tables[0].suffix}"
        )
    if tables:
        return partial(open_tables, path, *tables)
    is_marked = split_folders or (path / CLASS_LIST).is_file() or (path / TEMPLATES_FILE).is_file()
    return partial(open_class_folders, path) if is_marked else None


def _inside(path: Path) -> list[Path]:
    return sorted(it for it in path.iterdir() if not is_litter(it.name)) if path.is_dir() else []


def _holds_images(folder: Path) -> bool:
    return any(it.is_file() and may_be_image(it.name) for it in _inside(folder))


def _tables(folder: Path) -> list[Path]:
    return [it for it in _inside(folder) if it.suffix.lower() in TABLES]


def _open(place: Path, contents: Contents, settings: "Evaluate") -> Benchmark:
    name = place.name if place.is_dir() else place.parent.name if place.stem in SPLIT_NAMES else place.stem
    is_medmnist = place.suffix == ".npz"
    entry = _namesake(set_name(place) if is_medmnist else name)
    kind: Kind = "general" if _plain(name) in ALSO_GENERAL else entry.kind if entry else "domain"
    kind = "general" if name in settings.general else "domain" if name in settings.domain else kind
    classes, templates = contents.classes, contents.templates
    if entry and is_medmnist:
        classes, templates = classes or entry.classes, templates or entry.templates
    if contents.has_classes and not classes:
        raise UserError(f"{place} has no class names; give it a folder of its own, with one a line in {CLASS_LIST}")
    if contents.has_classes and not templates:
        templates = [DEFAULT_TEMPLATE]
    if contents.has_classes and len(classes) < 2:
        raise UserError(f"{place} has only the class {classes[0]!r}; a benchmark needs at least two")
    as_datacomp_saves_it = (
        entry and entry.folder == name and name.startswith("wds_") and contents.task == "classification"
    )
    metric = entry.metric if entry and as_datacomp_saves_it else USUAL_METRIC[contents.task]
    return Benchmark(name, kind, metric, contents.task, contents.splits, classes, templates)


def _namesake(name: str) -> Entry | None:
    """The published benchmark that a folder is called after: `cifar100`, `CIFAR-100` or `wds_vtab-cifar100_test`."""
    for entry in catalog().values():
        if _plain(name) in map(_plain, (entry.name, entry.name.rpartition("/")[2], entry.title, entry.folder)):
            return entry
    return None


def _plain(name: str) -> str:
    return re.sub(r"^wds_|_test$|[\W_]", "", name.lower())
