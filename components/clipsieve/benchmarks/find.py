"""Finds the benchmarks that the settings name. Imports no torch."""

from typing import TYPE_CHECKING

from clipsieve.benchmarks.benchmark import Benchmark, Contents, Kind
from clipsieve.benchmarks.catalog import suite
from clipsieve.benchmarks.layouts.webdataset import open_webdataset
from clipsieve.errors import UserError

if TYPE_CHECKING:
    from clipsieve.pipeline.config import Settings
    from clipsieve.pipeline.job import Job

USUAL_METRIC = {"classification": "acc1", "multilabel": "mean_auc", "retrieval": "mean_recall_at_1"}


def named_benchmarks(settings: "Settings") -> list[Benchmark]:
    """Every benchmark that the settings name and that is on disk."""
    path = settings.evaluate.path
    if path is None:
        return []
    if not path.is_dir():
        raise UserError(f"evaluate.path {path} does not exist; check the path")
    folders = [path] if (path / "test").is_dir() else sorted(it for it in path.iterdir() if (it / "test").is_dir())
    return [_own(it.name, open_webdataset(it), settings) for it in folders]


def images_identity(job: "Job") -> list[str]:
    """Changes when the test images of the named benchmarks do."""
    return sorted({it.test.identity(job.store.digest) for it in named_benchmarks(job.settings)})


def _own(name: str, contents: Contents, settings: "Settings") -> Benchmark:
    general = {it.name.rpartition("/")[2] for it in suite("general")} | {"flickr8k", *settings.evaluate.general}
    kind: Kind = "general" if name in general else "domain"
    return Benchmark(name, kind, USUAL_METRIC[contents.task], **vars(contents))
