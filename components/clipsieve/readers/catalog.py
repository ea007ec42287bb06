"""The published benchmarks, as the files in `suites/` describe them."""

import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Literal

from clipsieve.errors import UserError, suggestion

Kind = Literal["domain", "general"]

SUITES = ("medical", "general")
EXTRA = "extra"  # published sets that count in neither suite


@dataclass(frozen=True, kw_only=True)
class PublishedFile:
    name: str
    url: str | None = None  # None: no script can fetch it
    checksum: str | None = None  # ALGORITHM:HEX
    side: int | None = None  # for a set that is published at several image sizes


@dataclass(frozen=True, kw_only=True)
class CatalogEntry:
    name: str
    suite: str
    title: str
    licence: str
    metric: str
    layout: str  # a key of `FORMATS`
    folder: str  # under the download folder; entries that share their files share it
    page: str
    size: int | None = None  # of the test split, where it is published
    group: str | None = None  # a part of the suite that has a mean of its own, such as a specialty
    hub: str | None = None  # a Hugging Face data set
    hub_files: Sequence[str] = ("classnames.txt", "zeroshot_classification_templates.txt", "dataset_type.txt", "test/*")
    files: Sequence[PublishedFile] = ()
    classes: Sequence[str] = ()
    templates: Sequence[str] = ()
    options: Mapping[str, str] = field(default_factory=dict)  # for the layout

    @property
    def kind(self) -> Kind:
        return "general" if self.suite == "general" else "domain"

    def files_at(self, side: int) -> list[PublishedFile]:
        return [file for file in self.files if file.side in (None, side)]


@cache
def suite(name: str) -> list[CatalogEntry]:
    data = tomllib.loads(files("clipsieve.readers").joinpath("suites", f"{name}.toml").read_text(encoding="utf-8"))
    entries = []
    for key, given in data["benchmarks"].items():
        values = {"folder": key} | data["defaults"] | given
        if "hub" in values:
            values["page"] = f"https://huggingface.co/datasets/{values['hub']}"
        for file in given.get("files", ()):
            if not file.pop("by_hand", False):
                file.setdefault("url", f"{values['page']}/files/{file['name']}?download=1")  # Zenodo's form
        values["files"] = [PublishedFile(**file) for file in given.get("files", ())]
        entries.append(CatalogEntry(name=key, suite=name, **values))
    return entries


def catalog() -> dict[str, CatalogEntry]:
    return {entry.name: entry for name in (*SUITES, EXTRA) for entry in suite(name)}


def entries_named(names: Iterable[str]) -> list[CatalogEntry]:
    """Each name is a whole suite or one benchmark."""
    chosen: dict[str, CatalogEntry] = {}
    for name in names:
        if name not in SUITES and name not in catalog():
            hint = suggestion(name, [*SUITES, *catalog()])
            advice = hint if hint.endswith("?") else "`clipsieve benchmarks list` shows them all"
            raise UserError(f"there is no benchmark or suite {name}; {advice}")
        chosen |= {entry.name: entry for entry in (suite(name) if name in SUITES else [catalog()[name]])}
    return list(chosen.values())
