"""What a run tells the registry about its model, and whether the registry still says so. Imports no MLflow."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.models.locate import folder_identity
from clipsieve.registry.local_database import alias_holder, local_path
from clipsieve.registry.manifest import matches
from clipsieve.registry.runs import sqlite_file
from clipsieve.store.artifacts import key_of

if TYPE_CHECKING:
    from clipsieve.stages.job import Job

CANDIDATE, CHAMPION = "candidate", "champion"
REGISTRATION_FILE = "registration.json"
TAGS_FORMAT = 1

# The tags that code reads back. The others are for people.
FORMAT_TAG = "clipsieve.format"
IDENTITY_TAG = "model.identity"
BASE_TAG = "base_model.identity"
EVALUATION_TAG = "evaluation.identity"
SUBSET_TAG = "subset.version"
MEMBERS_TAG = "subset.identity"


def model_identity(weights: str, tags: Mapping[str, str]) -> str:
    """By the weights, not by the settings: on other hardware the same training gives a slightly different model."""
    return key_of({MEMBERS_TAG: tags[MEMBERS_TAG]} if MEMBERS_TAG in tags else {}, weights)


def model_place(tags: Mapping[str, str]) -> str:
    return f"models/{tags.get(IDENTITY_TAG)}"


def evaluation_place(tags: Mapping[str, str]) -> str:
    return f"evaluations/{tags[EVALUATION_TAG]}"


def files_uri(source: str, tags: Mapping[str, str]) -> str:
    """The folder that holds both places of a version: that of the run which first registered it."""
    return source.removesuffix(f"/{model_place(tags)}")


def input_tags(job: "Job") -> dict[str, str]:
    """The tags that can change while the model stays the same."""
    tags = {}
    if "evaluate" in job.needs("publish"):
        tags[EVALUATION_TAG] = job.key("evaluate")
    if "version" in job.needs("publish"):
        version = job.artifact("version").summary
        tags[SUBSET_TAG] = version["tag"]
        tags |= {f"subset.{name}": version[name] for name in ("content", "commit", "repository")}
    return tags


def is_candidate(job: "Job", published: Path) -> bool:
    """Whether the version that a publish artifact describes is of today's weights, whole, and holds the alias."""
    registration, candidate = json.loads((published / REGISTRATION_FILE).read_bytes()), _candidate(job)
    if candidate is None:
        return False
    number, source, tags = candidate
    identity = model_identity(folder_identity(job.artifact("train").path, job.store), registration["tags"])
    if number != registration["version"] or not (input_tags(job) | {IDENTITY_TAG: identity}).items() <= tags.items():
        return False
    manifests, uri = registration["manifests"].items(), files_uri(source, tags)
    if folder := local_path(uri):
        return all(matches(folder / place, manifest, job.store) for place, manifest in manifests)

    from clipsieve.registry.versions import open_registry

    with open_registry(job.settings) as registry:  # sizes must do: a cached run cannot wait for a download
        files = registry.files(source, tags)
        return all(files.has_sizes(place, manifest["sizes"]) for place, manifest in manifests)


def _candidate(job: "Job") -> tuple[int, str, dict[str, str]] | None:
    if database := sqlite_file(job.settings):
        return alias_holder(database, job.settings.publish.name, CANDIDATE)

    from clipsieve.registry.versions import open_registry

    with open_registry(job.settings) as registry:
        version = registry.holder(CANDIDATE)
        if version is None or registry.run_is_deleted(version):
            return None
    return int(version.version), str(version.source), version.tags
