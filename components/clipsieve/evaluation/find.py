"""The benchmarks that the settings name: published ones, and the user's own. Imports no torch."""

from collections import Counter

from clipsieve.errors import UserError
from clipsieve.progress import log
from clipsieve.readers.benchmarks.benchmark import Benchmark
from clipsieve.readers.benchmarks.named import open_published, own_benchmarks
from clipsieve.readers.catalog import entries_named
from clipsieve.readers.records import MissingFiles
from clipsieve.settings import Settings
from clipsieve.store.artifacts import Store


def _look_for(settings: Settings) -> tuple[list[Benchmark], list[str]]:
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
    return _look_for(settings)[0]


def checked_benchmarks(settings: Settings, store: Store) -> list[Benchmark]:
    """The same, after all the checks that need no model. Warns of those that have not been fetched."""
    from clipsieve.evaluation.examples import stored_examples  # pyarrow is slow to import

    found, missing = _look_for(settings)
    fetch = f"`clipsieve benchmarks fetch {' '.join(settings.evaluate.benchmarks)}`"
    if not found:
        raise UserError(f"none of evaluate.benchmarks is in the download folder; run {fetch}")
    if missing:
        log.warning("evaluate: %s will be left out; %s gets what is missing", ", ".join(missing), fetch)
    for benchmark in found:
        stored_examples(store, benchmark)
    return found
