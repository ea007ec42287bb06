"""The table of formats. A new format is a module here, whose reader gives records, and a line in `FORMATS`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from clipsieve.readers.formats import clip_benchmark, folders, medmnist, published, stored, table, webdataset
from clipsieve.readers.listing import Found, Listing
from clipsieve.readers.records import Dataset


@dataclass(frozen=True)
class Format:
    # Cuts the files of a pool or a target into shards. Gives None if they are not in this format.
    shards: Callable[[Listing], Found | None] = lambda listing: None
    # Opens a path as a labelled data set, with the `options` of its entry in a suite.
    dataset: Callable[..., Dataset] | None = None
    # Whether a path under `evaluate.path` is plainly one data set in this format. Tables and folders of
    # classes take the user's settings, so `benchmarks/discover.py` opens them itself.
    is_dataset: Callable[[Path], bool] = lambda path: False


# They are tried in this order. A suite names the `layout` of a published benchmark by its key.
FORMATS = {
    "stored": Format(stored.open_shards),
    "webdataset": Format(webdataset.open_shards, clip_benchmark.open_dataset, clip_benchmark.is_dataset),
    "table": Format(table.open_shards),
    "medmnist": Format(medmnist.open_shards, medmnist.open_dataset, medmnist.is_dataset),
    "folders": Format(folders.open_shards),
    "chestxray14": Format(dataset=published.open_chestxray14),
    "micro_bench": Format(dataset=published.open_micro_bench),
    "captioned_zip": Format(dataset=partial(published.open_zip, "retrieval", published.captioned)),
    "winogavil": Format(dataset=partial(published.open_zip, "association", published.winogavil)),
    "lc25000": Format(dataset=partial(published.open_zip, "classification", published.lc25000)),
}
