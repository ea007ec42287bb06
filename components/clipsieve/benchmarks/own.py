"""Finds and opens the user's own benchmarks, under `evaluate.path`. Imports no torch."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.benchmarks.benchmark import Benchmark, Contents, Kind
from clipsieve.benchmarks.catalog import Entry, catalog
from clipsieve.benchmarks.layouts.class_folders import is_image, open_class_folders, visible
from clipsieve.benchmarks.layouts.medmnist import open_medmnist, set_name
from clipsieve.benchmarks.layouts.webdataset import open_webdataset
from clipsieve.benchmarks.layouts.wording import CLASSES_FILE
from clipsieve.errors import UserError, suggestion

if TYPE_CHECKING:
    from clipsieve.pipeline.config.evaluate import Evaluate

USUAL_METRIC = {"classification": "acc1", "multilabel": "mean_auc", "retrieval": "mean_recall_at_1"}
USUAL_TEMPLATES = ("an image of {c}.",)
# Well-known general sets, beyond the names of the general suite.
ALSO_GENERAL = (
    *("caltech256", "coco", "flickr8k", "flickr30k", "flowers102", "imagenet", "mscococaptions", "oxfordpets"),
    *("fer2013", "fashionmnist", "places365", "stanfordcars", "tinyimagenet", "voc2007multilabel"),
)

Opener = Callable[[Path], Contents]


def own_benchmarks(settings: "Evaluate") -> list[Benchmark]:
    if settings.path is None:
        return []
    path = settings.path.expanduser().absolute()
    if not path.exists():
        raise UserError(f"evaluate.path {settings.path} does not exist; check the path")
    benchmarks = [_open(place, opener, settings) for place, opener in _discover(path)]
    names = [it.name for it in benchmarks]
    for key, listed in (("general", settings.general), ("domain", settings.domain)):
        if unknown := [name for name in listed if name not in names]:
            raise UserError(
                f"evaluate.{key} names {unknown[0]}, which is not in {path}; {suggestion(unknown[0], names)}"
            )
    return benchmarks


def _discover(path: Path) -> Iterator[tuple[Path, Opener]]:
    """`path` is one benchmark, or a folder of them. A folder that is neither is an error, never passed over."""
    if opener := _layout(path):
        yield path, opener
        return
    inside = [it for it in visible(path) if it.is_dir() or it.suffix == ".npz"] if path.is_dir() else []
    if not inside:
        raise UserError(
            f"{path} is not a benchmark; evaluate.path takes clip_benchmark's layout, a MedMNIST .npz, "
            "a table with image and label columns, a folder of images for each class, or a folder of any of those"
        )
    for child in inside:
        yield from _discover(child)


def _layout(path: Path) -> Opener | None:
    if path.is_file():
        return open_medmnist if path.suffix == ".npz" else None
    if any(path.glob("test/*.tar")) or (path / "test" / "nshards.txt").is_file():
        return open_webdataset
    folders = [it for it in visible(path) if it.is_dir()]
    if any(it.name.lower() == "test" for it in folders):
        return open_class_folders
    if any(_layout(it) for it in folders):
        return None
    return open_class_folders if any(is_image(file) for it in folders for file in it.iterdir()) else None


def _open(place: Path, opener: Opener, settings: "Evaluate") -> Benchmark:
    name = place.stem if place.is_file() else place.resolve().name if place.name == ".." else place.name
    contents, entry = opener(place), _namesake(set_name(place) if place.is_file() else name)
    kind: Kind = "general" if _plain(name) in ALSO_GENERAL else entry.kind if entry else "domain"
    kind = "general" if name in settings.general else "domain" if name in settings.domain else kind
    classes, templates = contents.classes, contents.templates
    if entry and opener is open_medmnist:
        classes, templates = classes or entry.classes, templates or entry.templates
    if contents.has_classes and not classes:
        raise UserError(f"{place} has no class names; give it a folder of its own, with one a line in {CLASSES_FILE}")
    if contents.has_classes and not templates:
        templates = USUAL_TEMPLATES
    as_published = entry and opener is open_webdataset and contents.task == "classification" and entry.folder == name
    metric = entry.metric if entry and as_published else USUAL_METRIC[contents.task]
    return Benchmark(name, kind, metric, contents.task, contents.splits, classes, templates)


def _namesake(name: str) -> Entry | None:
    """The published benchmark that a folder is called after: `cifar100`, `CIFAR-100` or `wds_vtab-cifar100_test`."""
    for entry in catalog().values():
        if _plain(name) in map(_plain, (entry.name, entry.name.rpartition("/")[2], entry.title, entry.folder)):
            return entry
    return None


def _plain(name: str) -> str:
    return re.sub(r"^wds_|_test$|[\W_]", "", name.lower())
