"""The published benchmarks, as the files in `suites/` describe them."""

import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files

from clipsieve.benchmarks.benchmark import Kind
from clipsieve.errors import UserError, suggestion

SUITES = ("general",)


@dataclass(frozen=True, kw_only=True)
class Entry:
    name: str
    suite: str
    title: str
    licence: str
    metric: str
    layout: str
    folder: str  # under the download folder; entries that share their files share it
    size: int | None = None  # of the test split, where it is published
    group: str | None = None  # a part of the suite that has a mean of its own, such as a specialty
    hub: str | None = None  # a Hugging Face data set
    revision: str = "main"
    classes: Sequence[str] = ()
    templates: Sequence[str] = ()
    options: Mapping[str, str] = field(default_factory=dict)  # for the layout

    @property
    def kind(self) -> Kind:
        return "general" if self.suite == "general" else "domain"


@cache
def suite(name: str) -> list[Entry]:
    data = tomllib.loads(files(__package__).joinpath("suites", f"{name}.toml").read_text(encoding="utf-8"))
    return [Entry(name=key, suite=name, **data["defaults"] | values) for key, values in data["benchmarks"].items()]


def catalog() -> dict[str, Entry]:
    return {entry.name: entry for name in SUITES for entry in suite(name)}


def entries_named(names: Iterable[str]) -> list[Entry]:
    """Each name is a whole suite or one benchmark."""
    known, chosen = catalog(), {}
    for name in names:
        if name not in SUITES and name not in known:
            hint = suggestion(name, [*SUITES, *known])
            advice = hint if hint.endswith("?") else "`clipsieve benchmarks list` shows them all"
            raise UserError(f"there is no benchmark or suite {name}; {advice}")
        chosen |= {entry.name: entry for entry in (suite(name) if name in SUITES else [known[name]])}
    return list(chosen.values())
