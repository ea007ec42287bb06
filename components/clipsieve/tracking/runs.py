"""Which MLflow run a job belongs to, and which of its stages that run holds.

The same settings on the same inputs are one run, so every pod finds it alone. Receipts in the workdir spare a fully
cached run from importing MLflow, and let a rerun record what an outage made it miss.
"""

import json
import os
from pathlib import Path
from typing import Any

from clipsieve.pipeline.config import Settings
from clipsieve.pipeline.job import Job
from clipsieve.pipeline.store import Artifact, key_of, write_whole

RECEIPT_FORMAT = 1


def tracking_uri(settings: Settings) -> str:
    return settings.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{default_database(settings)}"


def default_database(settings: Settings) -> Path:
    return settings.workdir.expanduser().resolve() / "mlflow.db"


def mlflow_run_id(job: Job) -> str:
    """The job's MLflow run, which is started if there is none."""
    path = _receipt_path(job)
    with job.store.lock("run", path.stem):
        receipt = _read_receipt(job, path)
        return _started(job, path, receipt)


def record_stage(job: Job, artifact: Artifact) -> None:
    path = _receipt_path(job)
    with job.store.lock("run", path.stem):
        receipt = _read_receipt(job, path)
        if job.settings.tracking.enabled and receipt["recorded"].get(artifact.kind) != artifact.key:
            from clipsieve.tracking.mlflow_log import log_stage

            log_stage(job.settings, _started(job, path, receipt), artifact)
            receipt["recorded"][artifact.kind] = artifact.key
        receipt["stages"][artifact.kind] = artifact.key
        write_whole(path, json.dumps(receipt, indent=1))


def _started(job: Job, path: Path, receipt: dict[str, Any]) -> str:
    if receipt["mlflow_run"] is None:
        from clipsieve.tracking.mlflow_log import start_run

        receipt["mlflow_run"] = start_run(job.settings)
        write_whole(path, json.dumps(receipt, indent=1))
    return str(receipt["mlflow_run"])


def _receipt_path(job: Job) -> Path:
    settings = job.settings
    inputs = job.key("embed"), settings.evaluate.identity(job)
    key = key_of(settings.fingerprint(), inputs, tracking_uri(settings), settings.tracking.experiment)
    return job.store.workdir / "runs" / f"{key}.json"


def _read_receipt(job: Job, path: Path) -> dict[str, Any]:
    database = default_database(job.settings)
    database_gone = tracking_uri(job.settings) == f"sqlite:///{database}" and not database.exists()
    receipt = json.loads(path.read_bytes()) if path.is_file() else {"format": RECEIPT_FORMAT, "stages": {}}
    if database_gone or "mlflow_run" not in receipt:
        receipt |= {"mlflow_run": None, "recorded": {}}
    return receipt
