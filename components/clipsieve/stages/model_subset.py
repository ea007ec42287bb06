"""No stage: the way from a registered model to its subset, through DVC or else through the workdir."""

import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from clipsieve.errors import ServiceError, UserError
from clipsieve.progress import log
from clipsieve.settings import Settings
from clipsieve.store.artifacts import Artifact, Store
from clipsieve.versioning.dvc_project import Project, open_project
from clipsieve.versioning.subset_contents import write_members, write_prototypes
from clipsieve.versioning.subset_files import restore
from clipsieve.versioning.subset_versions import SubsetVersion, find_version


class WrongRepository(UserError):
    """Its tag of that name is another subset. People must learn that, even where the workdir could serve."""


@dataclass(frozen=True)
class RegisteredModel:
    name: str
    number: int
    tags: Mapping[str, str]
    run_tags: Mapping[str, str]

    def __str__(self) -> str:
        return f"models:/{self.name}/{self.number}"

    @property
    def subset_name(self) -> str:
        return self.tags.get("subset.version") or f"{self.name}-{self.number}-subset"


def registered_model(reference: str, settings: Settings) -> RegisteredModel | None:
    """None unless `reference` is `models:/NAME/N` or `models:/NAME@ALIAS`."""
    if not (found := re.fullmatch(r"models:/([^/@]+)[/@](.+)", reference)):
        return None
    from clipsieve.registry.versions import open_registry

    with open_registry(settings, create=False) as registry:
        version = replace(registry, name=found[1]).resolve(found[2])
        if not version.tags.keys() & {"subset.version", "subset.identity"}:
            raise UserError(f"{reference} was not trained on a subset; its tag train.data says on what")
        return RegisteredModel(found[1], int(version.version), version.tags, registry.run_tags(version))


def subset_version(model: RegisteredModel, settings: Settings) -> tuple[Project, SubsetVersion]:
    if "subset.version" not in model.tags:
        raise UserError(f"the subset of {model} was not versioned; repeat its run with version.name set")
    project = open_project(settings.version)
    version = find_version(project.git, model.tags["subset.version"])
    if version.record["identity"] != model.tags["subset.content"]:
        repository = model.tags["subset.repository"]
        raise WrongRepository(f"{version.tag} here is not the subset of {model}; use the repository {repository}")
    return project, version


def restore_subset(model: RegisteredModel, settings: Settings, out: Path) -> int:
    """Returns the number of pairs. A version comes first, since it also holds the decisions and the pairs' hashes."""
    store = Store(settings.workdir)
    try:
        return restore(*subset_version(model, settings), out)
    except WrongRepository:
        raise
    except (UserError, ServiceError) as error:
        if (selected := _selection(model, store)) is None:
            raise type(error)(f"{error}, or use the workdir that trained it") from None
    log.info("the subset comes from the workdir, since no version of it is at hand")
    if selected.summary.get("decisions", {}).get("corrected"):
        log.warning("the model was trained with corrected captions, which are in its run's select.decisions")
    with tempfile.TemporaryDirectory(prefix=".clipsieve-", dir=out.parent) as folder:
        (data := Path(folder, "data")).mkdir()
        write_members(data, selected.path)
        if (key := model.run_tags.get("synthesize.identity")) and (synthesized := store.find("synthesize", key)):
            write_prototypes(data, synthesized.path, store, with_captions=False)
        data.replace(out)
    return int(selected.summary["pairs"])


def _selection(model: RegisteredModel, store: Store) -> Artifact | None:
    """What the model's own run selected or, failing that, any selection of the very same pairs."""
    others = sorted(folder.name for folder in store.path("select", "").glob("*"))
    found = (store.find("select", key) for key in (model.run_tags.get("select.identity"), *others) if key)
    return next((it for it in found if it and it.summary["subset"] == model.tags.get("subset.identity")), None)
