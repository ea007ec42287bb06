"""What a run tells the registry about its model, and whether the registry still says so. Imports no MLflow."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

from clipsieve.pipeline.config import Settings
from clipsieve.pipeline.job import Job
from clipsieve.tracking.runs import sqlite_file

CANDIDATE, CHAMPION = "candidate", "champion"
REGISTRATION_FILE = "registration.json"
TAGS_FORMAT = 1

# The tags that code reads back. The others are for people.
FORMAT_TAG = "clipsieve.format"
IDENTITY_TAG = "model.identity"
EVALUATION_TAG = "evaluation.identity"
SUBSET_TAG = "subset.version"


def input_tags(job: Job) -> dict[str, str]:
    """The tags that can change while the model stays the same."""
    tags = {}
    if "evaluate" in job.needs("publish"):
        tags[EVALUATION_TAG] = job.key("evaluate")
    if "version" in job.needs("publish"):
        version = job.artifact("version").summary
        tags[SUBSET_TAG] = version["tag"]
        tags |= {f"subset.{name}": version[name] for name in ("content", "commit", "repository")}
    return tags


def is_candidate(job: Job, published: Path) -> bool:
    """Whether the version that a publish artifact describes is there, up to date, and holds the alias."""
    registration = json.loads((published / REGISTRATION_FILE).read_bytes())
    expected = input_tags(job) | {IDENTITY_TAG: registration["tags"][IDENTITY_TAG]}
    version, tags = _candidate(job.settings)
    return version == registration["version"] and expected.items() <= tags.items()


def _candidate(settings: Settings) -> tuple[int | None, dict[str, str]]:
    name = settings.publish.name
    if database := sqlite_file(settings):  # read directly, since importing MLflow takes longer than a cached run
        query = """SELECT version, key, value FROM registered_model_aliases
                   JOIN model_version_tags USING (name, version) WHERE name = ? AND alias = ?"""
        try:
            with closing(sqlite3.connect(f"{database.resolve().as_uri()}?mode=ro", uri=True)) as connection:
                rows = connection.execute(query, (name, CANDIDATE)).fetchall()
        except sqlite3.Error:  # publish then runs, and MLflow makes the database or says what is wrong with it
            rows = []
        return rows[0][0] if rows else None, {key: value for _, key, value in rows}

    from clipsieve.tracking.registry import open_registry

    with open_registry(settings) as registry:
        candidate = registry.holder(CANDIDATE)
    return (int(candidate.version), candidate.tags) if candidate else (None, {})
