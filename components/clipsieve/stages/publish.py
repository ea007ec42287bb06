"""publish: the trained model becomes a version in MLflow's registry, under the alias `candidate`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.errors import UserError, redact
from clipsieve.registry.connection import tracking_identity
from clipsieve.settings.public import public_settings
from clipsieve.stages.definition import Definition
from clipsieve.store.artifacts import Artifact, Summary

if TYPE_CHECKING:
    from clipsieve.stages.job import Job

REGISTRATION_FILE = "registration.json"


def is_on(job: "Job") -> bool:
    return job.settings.tracking.enabled and job.is_on("train")


def unneeded(job: "Job") -> set[str]:
    """A model that was trained on the whole pool or on the target alone must not name a subset."""
    unused = {"select", "synthesize"} - set(job.needs("train"))
    return unused | ({"version"} if unused == {"select", "synthesize"} else set())


def key(job: "Job") -> object:
    """The settings are left out. They are lineage: they tell of the run that first gave these weights."""
    settings = job.settings
    base = job.model_identity(settings.train.base_model(settings))
    return settings.publish.name, tracking_identity(settings), base, job.train.data


def still_holds(job: "Job", artifact: Artifact) -> bool:
    from clipsieve.registry.versions import open_registry

    registration = json.loads((artifact.path / REGISTRATION_FILE).read_bytes())
    with open_registry(job.settings) as registry:
        return registry.is_candidate(registration, job.inputs("publish"))


def run(job: "Job", out: Path) -> Summary:
    from clipsieve.code_version import code_tags
    from clipsieve.registry.linked_weights import keep_changes
    from clipsieve.registry.version_files import IDENTITY_TAG
    from clipsieve.registry.versions import BASE_TAG, CANDIDATE, open_registry

    settings, inputs = job.settings, job.inputs("publish")
    for stage in ("train", "evaluate"):
        if stage in inputs and not inputs[stage].is_intact():
            raise UserError(f"the output of {stage} is damaged; remove {inputs[stage].path} and run again")
    base = settings.train.base_model(settings)
    origin = code_tags() | {
        "base_model.name": redact(f"{base.name} {base.pretrained}" if base.pretrained else base.name),
        BASE_TAG: job.model_identity(base),
        "train.data": str(job.train.data),
    }
    run_id = job.tracked_run().mlflow_id()
    with open_registry(settings) as registry:
        registration = registry.register(inputs, run_id, origin, public_settings(settings), scratch=out)
    keep_changes(job.store, registration["tags"][IDENTITY_TAG], inputs["train"], job.model_folder(base))
    (out / REGISTRATION_FILE).write_text(json.dumps(registration, indent=1), encoding="utf-8")

    name, number = registration["name"], registration["version"]
    headline = f"registered models:/{name}/{number} as @{CANDIDATE}"
    return {"name": name, "version": number, "uri": f"models:/{name}/{number}", "headline": headline}


DEFINITION = Definition(revision=3, is_on=is_on, unneeded=unneeded, key=key, still_holds=still_holds, run=run)
