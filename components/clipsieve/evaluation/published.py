"""Opens a published benchmark from the download folder. Imports no torch."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.evaluation.benchmark import Benchmark, Contents, MissingFiles
from clipsieve.evaluation.layouts.chestxray14 import open_chestxray14
from clipsieve.evaluation.layouts.medmnist import open_medmnist
from clipsieve.evaluation.layouts.micro_bench import open_micro_bench
from clipsieve.evaluation.layouts.webdataset import open_webdataset
from clipsieve.evaluation.layouts.wording import TEMPLATES_FILE
from clipsieve.evaluation.layouts.zipped import open_captioned_zip, open_lc25000, open_winogavil
from clipsieve.readers.catalog import Entry
from clipsieve.readers.labels import CLASS_LIST

if TYPE_CHECKING:
    from clipsieve.settings import Settings

LAYOUTS: dict[str, Callable[..., Contents]] = {
    "captioned_zip": open_captioned_zip,
    "chestxray14": open_chestxray14,
    "lc25000": open_lc25000,
    "medmnist": open_medmnist,
    "micro_bench": open_micro_bench,
    "webdataset": open_webdataset,
    "winogavil": open_winogavil,
}


def folder_of(entry: Entry, settings: "Settings") -> Path:
    return (settings.evaluate.downloads or settings.workdir / "benchmarks").expanduser() / entry.folder


def open_published(entry: Entry, settings: "Settings") -> Benchmark:
    """Raises MissingFiles if it has not been fetched, or only in part."""
    place = folder = folder_of(entry, settings)
    if entry.layout == "medmnist":
        place = folder / entry.files_at(settings.evaluate.medmnist_side)[0].name
    contents = LAYOUTS[entry.layout](place, **entry.options)
    classes, templates = contents.classes or entry.classes, contents.templates or entry.templates
    if entry.hub:  # a copy on the Hub brings its maker's wording, which serves only where the suite has none
        classes, templates = entry.classes or classes, entry.templates or templates
    if contents.has_classes and not (classes and templates):
        raise MissingFiles(f"{folder / (TEMPLATES_FILE if classes else CLASS_LIST)} is missing; restore it")
    return Benchmark(entry.name, entry.kind, entry.metric, contents.task, contents.splits, classes, templates)
