"""publish: the trained model becomes a version in MLflow's registry, under the alias `candidate`."""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.code_version import code_tags
from clipsieve.errors import UserError, redact
from clipsieve.models.locate import folder_identity
from clipsieve.registry.manifest import Manifest
from clipsieve.registry.registration import (
    BASE_TAG,
    CANDIDATE,
    FORMAT_TAG,
    IDENTITY_TAG,
    MEMBERS_TAG,
    REGISTRATION_FILE,
    TAGS_FORMAT,
    evaluation_place,
    input_tags,
    model_identity,
    model_place,
)
from clipsieve.registry.runs import mlflow_run_id, page_url
from clipsieve.registry.version_files import VersionFiles
from clipsieve.registry.versions import open_registry
from clipsieve.settings.public import public_settings
from clipsieve.stages.definition import Definition
from clipsieve.store.artifacts import Artifact, Summary

if TYPE_CHECKING:
    from clipsieve.stages.job import Job


def is_on(job: "Job") -> bool:
    return job.settings.tracking.enabled and job.is_on("train")


def unneeded(job: "Job") -> set[str]:
    """A model that was trained on the whole pool or on the target alone must not name a subset."""
    unused = {"select", "synthesize"} - set(job.needs("train"))
    return unused | ({"version"} if {"select", "synthesize"} <= unused else set())


def key(job: "Job") -> object:
    from clipsieve.registry.runs import tracking_identity

    return job.settings.publish.name, tracking_identity(job.settings)


def still_holds(job: "Job", artifact: Artifact) -> bool:
    from clipsieve.registry.registration import is_candidate

    return is_candidate(job, artifact.path)


def run(job: "Job", out: Path) -> Summary:
    model, name = _intact(job, "train"), job.settings.publish.name
    weights = folder_identity(model.path, job.store)
    evaluation = _intact(job, "evaluate") if "evaluate" in job.needs("publish") else None
    if evaluation and evaluation.summary["weights"] != weights:
        raise UserError(f"the evaluation is of other weights than the model's; remove {evaluation.path} and run again")
    subset = {MEMBERS_TAG: job.artifact("select").summary["subset"]} if "select" in job.needs("publish") else {}
    tags = {IDENTITY_TAG: model_identity(weights, subset)} | subset | input_tags(job)
    run_id = mlflow_run_id(job)

    with open_registry(job.settings) as registry, job.store.lock("model", name):
        version = registry.find(tags[IDENTITY_TAG])
        if version and registry.run_is_deleted(version):
            registry.client.restore_run(str(version.run_id))
        source = str(version.source) if version else registry.source_in(run_id, tags)
        manifests = _upload(registry.files(source, tags), model, evaluation, out)
        # Only now, so that no version or tag names files that are not all there.
        version = version or registry.add(run_id, source, {FORMAT_TAG: str(TAGS_FORMAT)} | _origin_tags(job) | tags)
        registry.tag(version, tags)
        registry.point(CANDIDATE, version)

    number = int(version.version)
    registration = {"format": TAGS_FORMAT, "name": name, "version": number, "tags": version.tags | tags}
    registration["manifests"] = manifests
    (out / REGISTRATION_FILE).write_text(json.dumps(registration, indent=1), encoding="utf-8")
    page = page_url(job.settings, f"models/{name}/versions/{number}")
    headline = f"registered models:/{name}/{number} as @{CANDIDATE}" + (f"\n{page}" if page else "")
    return {"name": name, "version": number, "uri": f"models:/{name}/{number}", "headline": headline}


def _intact(job: "Job", stage: str) -> Artifact:
    artifact = job.artifact(stage)
    if not artifact.is_intact():
        raise UserError(f"the output of {stage} is damaged; remove {artifact.path} and run again")
    return artifact


def _upload(files: VersionFiles, model: Artifact, evaluation: Artifact | None, out: Path) -> dict[str, Manifest]:
    """A model that the registry has whole is left as it is, since it may be serving."""
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        stored = files.model(Path(scratch))
    manifests = {model_place(files.tags): stored.manifest if stored else files.upload_model(model.path)}
    if evaluation:
        manifests[evaluation_place(files.tags)] = files.upload_evaluation(evaluation.path)
    return manifests


def _origin_tags(job: "Job") -> dict[str, str]:
    settings = job.settings
    base = settings.train.base_model(settings)
    return code_tags() | {
        "settings": json.dumps(public_settings(settings)),
        "base_model.name": redact(" ".join(filter(None, (base.name, base.pretrained)))),
        BASE_TAG: job.model_identity(base),
        "train.data": settings.train.data,
    }


DEFINITION = Definition(revision=2, is_on=is_on, unneeded=unneeded, key=key, still_holds=still_holds, run=run)
