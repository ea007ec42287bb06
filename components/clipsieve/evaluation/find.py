"""The benchmarks that the settings name: published ones, and the user's own. Imports no torch."""

from collections import Counter
from typing import TYPE_CHECKING

from clipsieve.errors import UserError, suggestion
from clipsieve.evaluation.benchmark import Benchmark, MissingFiles
from clipsieve.evaluation.own import own_benchmarks
from clipsieve.evaluation.published import open_published
from clipsieve.readers.catalog import catalog, entries_named

if TYPE_CHECKING:
    from clipsieve.settings import Settings


def survey(settings: "Settings") -> tuple[list[Benchmark], list[str]]:
    """Those that are on disk, and the names of the published ones that are not."""
    found, missing = own_benchmarks(settings.evaluate), []
    for entry in entries_named(settings.evaluate.benchmarks):
        try:
            found.append(open_published(entry, settings))
        except MissingFiles:
            missing.append(entry.name)
    for name, count in Counter([*(it.name for it in found), *missing]).items():
        if count > 1:
            raise UserError(f"two benchmarks are called {name}; rename the one under evaluate.path")
    return found, missing


def named_benchmarks(settings: "Settings") -> list[Benchmark]:
    return survey(settings)[0]


def find_benchmark(settings: "Settings", name: str) -> Benchmark:
    """One of the user's own, or a published one, whether or not the settings have it measured."""
    own = {it.name: it for it in own_benchmarks(settings.evaluate)}
    if name in own:
        return own[name]
    if name not in catalog():
        raise UserError(f"there is no benchmark {name}; {suggestion(name, [*own, *catalog()])}")
    try:
        return open_published(catalog()[name], settings)
    except MissingFiles:
        raise UserError(f"{name} is not in the download folder; run `clipsieve benchmarks fetch {name}`") from None
