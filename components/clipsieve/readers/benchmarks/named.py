"""Opens the benchmarks that the settings name: published ones, and the user's own under `evaluate.path`."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from clipsieve.errors import UserError, suggestion
from clipsieve.io.files import absolute
from clipsieve.io.tables import plain
from clipsieve.readers.benchmarks.benchmark import Benchmark, BenchmarkShard
from clipsieve.readers.benchmarks.discover import discover
from clipsieve.readers.catalog import CatalogEntry, Kind, catalog, entries_named
from clipsieve.readers.fields import chosen_names
from clipsieve.readers.formats import FORMATS
from clipsieve.readers.formats.medmnist import published_name
from clipsieve.readers.formats.table_dataset import COLUMN_SETTINGS
from clipsieve.readers.labels import CLASS_LIST, DEFAULT_TEMPLATE, TEMPLATES_FILE, plain_label
from clipsieve.readers.pairs import Shard
from clipsieve.readers.records import Dataset, MissingFiles
from clipsieve.readers.splits import split_named
from clipsieve.settings import Settings
from clipsieve.settings.inputs import Source
from clipsieve.settings.results import Evaluate

USUAL_METRIC = {"classification": "acc1", "multilabel": "mean_auc", "retrieval": "mean_recall_at_1"}
# Well-known general sets, beyond the names of the general suite.
ALSO_GENERAL = (
    *("caltech256", "coco", "flickr8k", "flickr30k", "flowers102", "imagenet", "mscococaptions", "oxfordpets"),
    *("fer2013", "fashionmnist", "places365", "stanfordcars", "tinyimagenet", "voc2007multilabel"),
)


def found_and_missing(settings: Settings) -> tuple[list[Benchmark], list[str]]:
    """Those that are on disk, and the names of the published ones that are not."""
    found, missing = own_benchmarks(settings.evaluate), []
    for entry in entries_named(settings.evaluate.benchmarks):
        try:
            found.append(open_published(entry, settings))
        except MissingFiles:
            missing.append(entry.name)
    for name, count in Counter([*(benchmark.name for benchmark in found), *missing]).items():
        if count > 1:
            raise UserError(f"two benchmarks are called {name}; rename the one under evaluate.path")
    return found, missing


def named_benchmarks(settings: Settings) -> list[Benchmark]:
    return found_and_missing(settings)[0]


def benchmark_shards(settings: Settings, splits: str) -> list[Shard]:
    """`splits` is `NAME/train` or `NAME/val`, or several of those with commas between them."""
    shards: list[Shard] = []
    for wanted in map(str.strip, splits.split(",")):
        name, _, split = wanted.rpartition("/")
        if split.lower() == "test":
            raise UserError(f"{wanted} is a test split, and learning from it would spoil its score; use val or train")
        if split not in ("train", "val"):
            raise UserError(f"{wanted} names no split; write NAME/val or NAME/train")
        benchmark = find_benchmark(settings, name)
        if split not in benchmark.splits:
            raise UserError(f"{name} has no {split} split, only {' and '.join(benchmark.splits)}; name another")
        shards.append(BenchmarkShard(benchmark, split, benchmark.source))
    return shards


def find_benchmark(settings: Settings, name: str) -> Benchmark:
    """One of the user's own, or a published one, whether or not the settings have it measured."""
    own = {benchmark.name: benchmark for benchmark in own_benchmarks(settings.evaluate)}
    if name in own:
        return own[name]
    if name not in catalog():
        raise UserError(f"there is no benchmark {name}; {suggestion(name, [*own, *catalog()])}")
    try:
        return open_published(catalog()[name], settings)
    except MissingFiles:
        raise UserError(f"{name} is not in the download folder; run `clipsieve benchmarks fetch {name}`") from None


def folder_of(entry: CatalogEntry, settings: Settings) -> Path:
    return (settings.evaluate.downloads or settings.workdir / "benchmarks").expanduser() / entry.folder


def open_published(entry: CatalogEntry, settings: Settings) -> Benchmark:
    """Raises MissingFiles if it has not been fetched, or only in part."""
    place = folder = folder_of(entry, settings)
    if entry.layout == "medmnist":
        place = folder / entry.files_at(settings.evaluate.medmnist_side)[0].name
    open_dataset = FORMATS[entry.layout].dataset
    assert open_dataset, f"{entry.layout} is a format of pools alone"
    dataset = open_dataset(place, **entry.options)
    classes, templates = dataset.classes or entry.classes, dataset.templates or entry.templates
    if entry.hub:  # a copy on the Hub brings its maker's wording, which serves only where the suite has none
        classes, templates = entry.classes or classes, entry.templates or templates
    if dataset.has_classes and not (classes and templates):
        raise MissingFiles(f"{folder / (TEMPLATES_FILE if classes else CLASS_LIST)} is missing; restore it")
    return Benchmark(entry.name, entry.kind, entry.metric, dataset.task, dataset.splits, classes, templates)


def own_benchmarks(settings: Evaluate) -> list[Benchmark]:
    if settings.path is None:
        return []
    path = Path(absolute(str(settings.path)))
    if not path.exists():
        raise UserError(f"evaluate.path {settings.path} does not exist; check the path")
    found = dict(discover(path, settings.source()))
    _require_settings_used(settings, list(found.values()))
    benchmarks = [_as_benchmark(place, dataset, settings, len(found) == 1) for place, dataset in found.items()]
    names = [benchmark.name for benchmark in benchmarks]
    scoped = settings.group_scope if isinstance(settings.group_scope, dict) else ()
    for key, listed in (("general", settings.general), ("domain", settings.domain), ("group_scope", scoped)):
        if unknown := [name for name in listed if name not in names]:
            raise UserError(
                f"evaluate.{key} names {unknown[0]}, which is not in {path}; {suggestion(unknown[0], names)}"
            )
    return benchmarks


def _require_settings_used(settings: Evaluate, datasets: list[Dataset]) -> None:
    """Among several benchmarks, a column setting applies to those that have the column. One must."""
    used = {plain(column) for dataset in datasets for column in dataset.columns}
    for field in COLUMN_SETTINGS:
        is_in_json = field == "group" and not used  # of shards
        if not (is_in_json or used.issuperset(map(plain, chosen_names(field, settings.source()) or ()))):
            raise UserError(f"no table under {settings.path} is read by evaluate.{field}_column; correct or unset it")
    if settings.class_names and isinstance(settings.class_names, tuple) and len(datasets) > 1:
        raise UserError(f"evaluate.class_names is one list for several benchmarks; give each a {CLASS_LIST} instead")


def _as_benchmark(place: Path, dataset: Dataset, settings: Evaluate, is_alone: bool) -> Benchmark:
    name = place.name if place.is_dir() else place.parent.name if split_named(place.stem) else place.stem
    is_medmnist = place.suffix == ".npz"
    # The published benchmark that it is called after: `cifar100`, `CIFAR-100` or `wds_vtab-cifar100_test`.
    called = _plain(published_name(place.name) if is_medmnist else name)
    spellings = ((known, (key, key.rpartition("/")[2], known.title, known.folder)) for key, known in catalog().items())
    entry = next((known for known, names in spellings if called in map(_plain, names)), None)
    kind: Kind = "general" if _plain(name) in ALSO_GENERAL else entry.kind if entry else "domain"
    kind = "general" if name in settings.general else "domain" if name in settings.domain else kind
    classes, templates = dataset.classes, dataset.templates
    if entry and is_medmnist:
        classes, templates = classes or entry.classes, templates or entry.templates
    if dataset.has_classes:
        classes = _reworded(classes, settings.class_names)
        templates = settings.templates if settings.templates and (is_alone or not templates) else templates
    if dataset.has_classes and not classes:
        raise UserError(f"{place} has no class names; give it a folder of its own, with one a line in {CLASS_LIST}")
    if dataset.has_classes and not templates:
        templates = [DEFAULT_TEMPLATE]
    if dataset.task == "classification" and len(classes) < 2:
        raise UserError(f"{place} has only the class {classes[0]!r}; a benchmark needs at least two")
    metric = USUAL_METRIC[dataset.task]
    if entry and entry.folder == name and name.startswith("wds_") and dataset.task == "classification":
        metric = entry.metric  # it is the published set, as DataComp saves it
    splits = dict(dataset.splits)
    if settings.split not in splits:
        raise UserError(f"{place} has no {settings.split} split; unset evaluate.split")
    splits["test"] = splits.pop(settings.split)  # so what is measured cannot be a target
    scope = settings.group_scope.get(name) if isinstance(settings.group_scope, dict) else settings.group_scope
    about = dataset.notes, Source(group_column=settings.group_column, group_scope=scope), dataset.groups_key
    return Benchmark(name, kind, metric, dataset.task, splits, classes, templates, *about)


def _reworded(classes: Sequence[str], names: tuple[str, ...] | dict[str, str]) -> Sequence[str]:
    if isinstance(names, tuple):
        return list(names) or classes
    words = {plain_label(label): name for label, name in names.items()}
    return [words.get(plain_label(name), name) for name in classes]


def _plain(name: str) -> str:
    return re.sub(r"^wds_|_test$|[\W_]", "", name.lower())
