"""Opens a published benchmark from the download folder."""

from pathlib import Path

from clipsieve.readers.benchmarks.benchmark import Benchmark
from clipsieve.readers.catalog import Entry
from clipsieve.readers.formats import FORMATS
from clipsieve.readers.labels import CLASS_LIST
from clipsieve.readers.records import MissingFiles
from clipsieve.readers.wording import TEMPLATES_FILE
from clipsieve.settings import Settings


def folder_of(entry: Entry, settings: Settings) -> Path:
    return (settings.evaluate.downloads or settings.workdir / "benchmarks").expanduser() / entry.folder


def open_published(entry: Entry, settings: Settings) -> Benchmark:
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
