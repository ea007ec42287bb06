"""A job as MLflow sees it: which run it is, and which datasets it reads and makes."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.errors import UserError
from clipsieve.features.screened import SCREENED
from clipsieve.io.files import absolute
from clipsieve.models.locate import folder_identity
from clipsieve.registry.connection import tracking_identity
from clipsieve.registry.entries import Dataset
from clipsieve.registry.runs import TrackedRun
from clipsieve.settings.inputs import Role
from clipsieve.stages.train import image_shards
from clipsieve.store.artifacts import Artifact, key_of

if TYPE_CHECKING:
    from clipsieve.stages.job import Job


def tracked_run(job: "Job") -> TrackedRun:
    """The same settings on the same inputs are one run, so every pod finds it alone."""
    inputs = job.key("embed"), job.own_key("evaluate"), job.own_key("select"), job.decisions_key(), job.names()
    place = tracking_identity(job.settings), job.settings.tracking.experiment
    key = key_of(job.settings.fingerprint(), inputs, *place, *_later_inputs(job))
    return TrackedRun(job.settings, job.store, key, partial(datasets_of, job))


def _later_inputs(job: "Job") -> list[object]:
    """The files that only `synthesize` and `train` read. They can change while their names stay."""
    found: list[object] = []
    with suppress(UserError):  # a run that ends before these stages may name files that are not there
        if job.settings.train.model.name or not job.embed_needs_model:
            found += filter(None, [_base_weights(job)])
        for role in job.roles:
            found += sorted(shard.identity(job.store.digest) for shard in image_shards(job, role) or ())
        if job.is_on("synthesize") and job.settings.synthesize.model.startswith("local-dir:"):
            found.append(job.own_key("synthesize"))
    return found


def _base_weights(job: "Job") -> str | None:
    """Selecting from stored embeddings must neither download nor convert `model.name`."""
    base = job.settings.train.base_model(job.settings)
    if base.pretrained and Path(base.pretrained).is_file():
        return job.store.digest(Path(base.pretrained))
    if (folder := Path(base.name.removeprefix("local-dir:")).expanduser()).is_dir():
        return folder_identity(folder, job.store)
    return job.model_identity(base) if job.settings.train.model.name else None


def datasets_of(job: "Job", artifact: Artifact) -> list[Dataset]:
    """The pool and the target for `embed`, and the subset for `select`."""

    def given(role: Role, context: str) -> Dataset:
        if role in job.roles:
            content = sorted(shard.identity(job.store.digest) for shard in job.shards(role))
            rows = artifact.summary[role]["pairs"] + artifact.summary[role]["reasons"].get(SCREENED, 0)
        else:
            content, rows = job.names(), len(job.names())
        path = getattr(job.settings, role).path
        return Dataset(role, context, key_of(content), path if path.startswith("benchmark:") else absolute(path), rows)

    if artifact.kind == "embed":
        return [given("pool", "selection"), *([given("target", "reference")] if job.has_domain else [])]
    if artifact.kind == "select":
        context, file = "training" if "select" in job.needs("train") else "unused", artifact.path / "subset.parquet"
        return [Dataset("subset", context, artifact.summary["subset"], str(file), artifact.summary["pairs"])]
    return []
