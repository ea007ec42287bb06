"""Which MLflow run a job belongs to, which of its stages that run holds, and how it stands.

The same settings on the same inputs are one run, so every pod finds it alone. Receipts in the workdir spare a fully
cached run from importing MLflow, and let a rerun record what an outage made it miss.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from pydantic import TypeAdapter

from clipsieve.errors import ServiceError, UserError, redact
from clipsieve.registry.local_database import follow_move
from clipsieve.settings import Settings
from clipsieve.store.artifacts import Artifact, key_of, write_whole

if TYPE_CHECKING:
    from clipsieve.stages.job import Job

RECEIPT_FORMAT = 1
WORST_STATUS_FIRST = ("FAILED", "KILLED", "RUNNING")


@dataclass
class Receipt:
    format: int = RECEIPT_FORMAT
    stages: dict[str, str] = field(default_factory=dict)  # the key of each finished stage
    recorded: dict[str, str] = field(default_factory=dict)  # those of them that the MLflow run holds; see `_record_of`
    unfinished: dict[str, str] = field(default_factory=dict)  # the status of each stage that was begun
    ticket: str = ""  # finds the run while its id is not noted
    mlflow_run: str | None = None
    mlflow_experiment: str | None = None

    @property
    def status(self) -> str:
        """Stages run side by side, and one that ends well must not hide one that did not."""
        return next((it for it in WORST_STATUS_FIRST if it in self.unfinished.values()), "FINISHED")

    def save(self, path: Path) -> None:
        write_whole(path, json.dumps(asdict(self), indent=1))


_RECEIPTS = TypeAdapter(Receipt)


def tracking_uri(settings: Settings) -> str:
    file = str(default_database(settings)).replace("%", "%25").replace("?", "%3F")
    return settings.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{file}"


def tracking_identity(settings: Settings) -> str:
    """Which MLflow this is. The workdir's own stays the same one wherever the workdir is moved."""
    return "workdir" if _is_in_workdir(settings) else redact(tracking_uri(settings))


def follow_workdir(settings: Settings) -> None:
    if _is_in_workdir(settings):
        follow_move(default_database(settings))


def default_database(settings: Settings) -> Path:
    return settings.workdir.expanduser().resolve() / "mlflow.db"


def sqlite_file(settings: Settings) -> Path | None:
    uri = tracking_uri(settings)
    return Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0])) if uri.startswith("sqlite:///") else None


def page_url(settings: Settings, page: str) -> str | None:
    """A page of MLflow's UI, if there is a server."""
    server = settings.tracking.ui_url or tracking_uri(settings)
    return f"{redact(server).rstrip('/')}/#/{page}" if server.startswith("http") else None


def run_url(job: "Job") -> str | None:
    """The page of the job's MLflow run, if that has begun."""
    with _receipt(job) as receipt:
        page = f"experiments/{receipt.mlflow_experiment}/runs/{receipt.mlflow_run}"
        return page_url(job.settings, page) if job.settings.tracking.enabled and receipt.mlflow_run else None


def mlflow_run_id(job: "Job") -> str:
    """The job's MLflow run, which is started if there is none."""
    with _receipt(job) as receipt:
        return _update_run(job, receipt)


@contextmanager
def working_on(job: "Job", stage: str) -> Iterator[None]:
    """The run is RUNNING from here until `record_stage`, or FAILED or KILLED if the block does not end well."""
    _set_status(job, stage, "RUNNING")
    try:
        yield
    except BaseException as error:
        with suppress(ServiceError):  # the stage's own fault is the one to report
            _set_status(job, stage, "FAILED" if isinstance(error, Exception) else "KILLED")
        raise


def record_stage(job: "Job", artifact: Artifact) -> None:
    with _receipt(job) as receipt:
        receipt.stages[artifact.kind] = artifact.key
        if receipt.unfinished.pop(artifact.kind, None):
            receipt.recorded.pop(artifact.kind, None)
        if job.settings.tracking.enabled and receipt.recorded.get(artifact.kind) != _record_of(job, artifact.key):
            _update_run(job, receipt)


def _is_in_workdir(settings: Settings) -> bool:
    database = sqlite_file(settings)
    return database is not None and database.resolve() == default_database(settings).resolve()


def _record_of(job: "Job", key: str) -> str:
    """A change of `tracking.share_examples` has each stage recorded again, which replaces the report."""
    return f"{key} with examples" if job.settings.tracking.share_examples else key


def _set_status(job: "Job", stage: str, status: str) -> None:
    if job.settings.tracking.enabled:
        with _receipt(job) as receipt:
            receipt.unfinished[stage] = status
            _update_run(job, receipt)


def _update_run(job: "Job", receipt: Receipt) -> str:
    """Bring the MLflow run up to the receipt. A run that someone deleted is replaced."""
    from clipsieve.registry import mlflow_log

    with_examples = job.settings.tracking.share_examples
    with mlflow_log.mlflow_client(job.settings) as client:
        if receipt.mlflow_run is None or mlflow_log.lifecycle_stage(client, receipt.mlflow_run) != "active":
            name = f"{job.settings.select.method} {job.settings.select.share * 100:g}%"
            run = mlflow_log.start_run(client, job.settings, name, receipt.ticket)
            receipt.mlflow_run, receipt.mlflow_experiment, receipt.recorded = run.run_id, run.experiment_id, {}
        for stage, key in receipt.stages.items():
            if receipt.recorded.get(stage) != _record_of(job, key) and (artifact := job.store.find(stage, key)):
                mlflow_log.log_stage(client, receipt.mlflow_run, artifact, with_examples=with_examples)
                receipt.recorded[stage] = _record_of(job, key)
        mlflow_log.set_status(client, receipt.mlflow_run, receipt.status)
    return receipt.mlflow_run


@contextmanager
def _receipt(job: "Job") -> Iterator[Receipt]:
    """The job's receipt, locked. It is saved even if the block fails, so what reached MLflow is not sent twice."""
    settings = job.settings
    inputs = job.key("embed"), job.own_key("evaluate")
    key = key_of(settings.fingerprint(), inputs, tracking_identity(settings), settings.tracking.experiment)
    path = job.store.workdir / "runs" / f"{key}.json"
    with job.store.lock("run", key):
        receipt = _read_receipt(path) or Receipt(ticket=key_of(key, job.store.workdir))
        if settings.tracking.enabled:
            follow_workdir(settings)
        if (database := sqlite_file(settings)) and not database.exists():
            receipt.mlflow_run, receipt.recorded = None, {}
        try:
            yield receipt
        finally:
            receipt.save(path)


def _read_receipt(path: Path) -> Receipt | None:
    """None if it is missing or damaged. The stages are then recorded again, in the run that has the same ticket."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > RECEIPT_FORMAT:
            raise UserError(f"{path} was written by a newer clipsieve; upgrade, or use another workdir")
        return _RECEIPTS.validate_python(stored)
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        return None
