"""publish: the trained model becomes a version in MLflow's registry, under the alias `candidate`."""

import json
from pathlib import Path

from clipsieve.errors import redact
from clipsieve.models.locate import folder_identity
from clipsieve.pipeline.job import Job
from clipsieve.pipeline.store import Summary, key_of
from clipsieve.tracking.code_version import code_tags
from clipsieve.tracking.registration import (
    CANDIDATE,
    EVALUATION_TAG,
    FORMAT_TAG,
    IDENTITY_TAG,
    REGISTRATION_FILE,
    TAGS_FORMAT,
    input_tags,
)
from clipsieve.tracking.registry import open_registry
from clipsieve.tracking.runs import mlflow_run_id, page_url
from clipsieve.tracking.values import public_settings


def run(job: Job, out: Path) -> Summary:
    model, name = job.artifact("train"), job.settings.publish.name
    evaluation = job.artifact("evaluate").path if "evaluate" in job.needs("publish") else None
    subset = {"subset.identity": job.artifact("select").summary["subset"]} if "select" in job.needs("publish") else {}
    # By the weights, not by the settings: on other hardware the same training gives a slightly different model.
    identity = key_of(subset, folder_identity(model.path, job.store))
    run_id, inputs = mlflow_run_id(job), input_tags(job)

    with open_registry(job.settings) as registry, job.store.lock("model", name):
        if version := registry.find(identity):
            if evaluation:
                registry.attach_evaluation(version, evaluation, inputs[EVALUATION_TAG])
            registry.tag(version, inputs)
        else:
            tags = {FORMAT_TAG: str(TAGS_FORMAT), IDENTITY_TAG: identity} | _origin_tags(job) | subset | inputs
            version = registry.add(run_id, model.path, evaluation, tags)
        registry.point(CANDIDATE, version)

    number = int(version.version)
    registration = {"format": TAGS_FORMAT, "name": name, "version": number, "tags": version.tags | inputs}
    (out / REGISTRATION_FILE).write_text(json.dumps(registration, indent=1), encoding="utf-8")
    page = page_url(job.settings, f"models/{name}/versions/{number}")
    headline = f"registered models:/{name}/{number} as @{CANDIDATE}" + (f"\n{page}" if page else "")
    return {"name": name, "version": number, "uri": f"models:/{name}/{number}", "headline": headline}


def _origin_tags(job: Job) -> dict[str, str]:
    settings = job.settings
    base = settings.train.base_model(settings)
    return code_tags() | {
        "settings": json.dumps(public_settings(settings)),
        "base_model.name": redact(" ".join(filter(None, (base.name, base.pretrained)))),
        "base_model.identity": job.model_identity(base),
        "train.data": settings.train.data,
    }
