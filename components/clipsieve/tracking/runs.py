"""Which MLflow run a job belongs to, which of its stages that run holds, and how it stands.

The same settings on the same inputs are one run, so every pod finds it alone. Receipts in the workdir spare a fully
cached run from importing MLflow, and let a rerun record what an outage made it miss.
"""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from urllib.parse import unquote

from clipsieve.errors import ServiceError, UserError, redact
from clipsieve.pipeline.config import Settings
from clipsieve.pipeline.job import Job
from clipsieve.pipeline.store import Artifact, key_of, write_whole

RECEIPT_FORMAT = 1
WORST_STATUS_FIRST = ("FAILED", "KILLED", "RUNNING")


@dataclass
class Receipt:
    format: int = RECEIPT_FORMAT
    stages: dict[str, str] = field(default_factory=dict)  # the key of each finished stage
    recorded: dict[str, str] = field(default_factory=dict)  # those of them that the MLflow run holds
    unfinished: dict[str, str] = field(default_factory=dict)  # the status of each stage that was begun
    ticket: str = field(default_factory=lambda: uuid.uuid4().hex)  # finds the run until its id is noted
    mlflow_run: str | None = None
    mlflow_experiment: str | None = None

    @property
    def status(self) -> str:
        """Stages run side by side, and one that ends well must not hide one that did not."""
        return next((it for it in WORST_STATUS_FIRST if it in self.unfinished.values()), "FINISHED")

    def save(self, path: Path) -> None:
        write_whole(path, json.dumps(asdict(self), indent=1))


def tracking_uri(settings: Settings) -> str:
    file = str(default_database(settings)).replace("%", "%25").replace("?", "%3F")
    return settings.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{file}"


def default_database(settings: Settings) -> Path:
    return settings.workdir.expanduser().resolve() / "mlflow.db"


def sqlite_file(settings: Settings) -> Path | None:
    uri = tracking_uri(settings)
    return Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0])) if uri.startswith("sqlite:///") else None


def page_url(settings: Settings, page: str) -> str | None:
    """A page of MLflow's UI, if there is a server."""
    server = settings.tracking.ui_url or tracking_uri(settings)
    return f"{redact(server).rstrip('/')}/#/{page}" if server.startswith("http") else None


def run_url(job: Job) -> str | None:
    """The page of the job's MLflow run, if that has begun."""
    with _receipt(job) as receipt:
        page = f"experiments/{receipt.mlflow_experiment}/runs/{receipt.mlflow_run}"
        return page_url(job.settings, page) if job.settings.tracking.enabled and receipt.mlflow_run else None


def mlflow_run_id(job: Job) -> str:
    """The job's MLflow run, which is started if there is none."""
    with _receipt(job) as receipt:
        return _update_run(job, receipt)


@contextmanager
def working_on(job: Job, stage: str) -> Iterator[None]:
    """The run is RUNNING from here until `record_stage`, or FAILED or KILLED if the block does not end well."""
    _set_status(job, stage, "RUNNING")
    try:
        yield
    except BaseException as error:
        with suppress(ServiceError):  # the stage's own fault is the one to report
            _set_status(job, stage, "FAILED" if isinstance(error, Exception) else "KILLED")
        raise


def record_stage(job: Job, artifact: Artifact) -> None:
    with _receipt(job) as receipt:
        receipt.stages[artifact.kind] = artifact.key
        if receipt.unfinished.pop(artifact.kind, None):
            receipt.recorded.pop(artifact.kind, None)
        if job.settings.tracking.enabled and receipt.recorded.get(artifact.kind) != artifact.key:
            _update_run(job, receipt)


def _set_status(job: Job, stage: str, status: str) -> None:
    if job.settings.tracking.enabled:
        with _receipt(job) as receipt:
            receipt.unfinished[stage] = status
            _update_run(job, receipt)


def _update_run(job: Job, receipt: Receipt) -> str:
    """Bring the MLflow run up to the receipt. A run that someone deleted is replaced."""
    from clipsieve.tracking import mlflow_log

    with mlflow_log.mlflow_client(job.settings) as client:
        if receipt.mlflow_run is None or not mlflow_log.is_active(client, receipt.mlflow_run):
            name = f"{job.settings.select.method} {job.settings.select.share * 100:g}%"
            run = mlflow_log.start_run(client, job.settings, name, receipt.ticket)
            receipt.mlflow_run, receipt.mlflow_experiment, receipt.recorded = run.run_id, run.experiment_id, {}
        for stage, key in receipt.stages.items():
            if receipt.recorded.get(stage) != key and (artifact := job.store.find(stage, key)):
                mlflow_log.log_stage(client, receipt.mlflow_run, artifact)
                receipt.recorded[stage] = key
        mlflow_log.set_status(client, receipt.mlflow_run, receipt.status)
    return receipt.mlflow_run


@contextmanager
def _receipt(job: Job) -> Iterator[Receipt]:
    """The job's receipt, locked. It is saved even if the block fails, so what reached MLflow is not sent twice."""
    settings = job.settings
    inputs = job.key("embed"), settings.evaluate.identity(job)
    key = key_of(settings.fingerprint(), inputs, redact(tracking_uri(settings)), settings.tracking.experiment)
    path = job.store.workdir / "runs" / f"{key}.json"
    with job.store.lock("run", key):
        stored = json.loads(path.read_bytes()) if path.is_file() else {}
        if stored.get("format", RECEIPT_FORMAT) > RECEIPT_FORMAT:
            raise UserError(f"{path} was written by a newer clipsieve; upgrade, or use another workdir")
        receipt = Receipt(**stored)
        if not stored:  # the ticket must be on disk before MLflow hears of it
            receipt.save(path)
        if (database := sqlite_file(settings)) and not database.exists():
            receipt.mlflow_run, receipt.recorded = None, {}
        try:
            yield receipt
        finally:
            receipt.save(path)
