"""MLflow runs: their settings, each stage's results, and their status. A stage that is recorded imports no MLflow."""

import csv
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.errors import ServiceError, redact
from clipsieve.registry.connection import NOT_FOUND, TICKET_TAG, experiment_id, mlflow_client, sqlite_file
from clipsieve.registry.links import run_url
from clipsieve.registry.sharing import RUN_FILES, RUN_FILES_WITH_EXAMPLES, RUN_TEXTS
from clipsieve.settings import Settings
from clipsieve.settings.public import numbers_in, public_settings, redacted
from clipsieve.store.artifacts import Artifact, Store
from clipsieve.store.receipts import Receipt, open_receipt

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import RunInfo


@dataclass(frozen=True)
class TrackedRun:
    """A run of the pipeline. What happens is noted in its receipt, and the MLflow run is then brought up to that."""

    settings: Settings
    store: Store
    key: str

    def mlflow_id(self) -> str:
        """Starts the MLflow run if there is none."""
        with self._receipt() as receipt:
            return self._send(receipt)

    def url(self) -> str | None:
        """The page of the MLflow run, if that has begun."""
        with self._receipt() as receipt:
            experiment, run = receipt.mlflow_experiment, receipt.mlflow_run
        return (
            run_url(self.settings, experiment, run) if self.settings.tracking.enabled and experiment and run else None
        )

    @contextmanager
    def working_on(self, stage: str) -> Iterator[None]:
        """The run is RUNNING from here until `record`, or FAILED or KILLED if the block does not end well."""

        def set_status(status: str) -> None:
            if self.settings.tracking.enabled:
                with self._receipt() as receipt:
                    receipt.unfinished[stage] = status
                    self._send(receipt)

        set_status("RUNNING")
        try:
            yield
        except BaseException as error:
            with suppress(ServiceError):  # the stage's own fault is the one to report
                set_status("FAILED" if isinstance(error, Exception) else "KILLED")
            raise

    def record(self, artifact: Artifact) -> None:
        """Note a finished stage."""
        stage = artifact.kind
        with self._receipt() as receipt:
            receipt.stages[stage] = artifact.key
            if receipt.unfinished.pop(stage, None):
                receipt.recorded.pop(stage, None)
            if self.settings.tracking.enabled and stage in self._unrecorded(receipt):
                self._send(receipt)

    @contextmanager
    def _receipt(self) -> Iterator[Receipt]:
        with open_receipt(self.store, self.key) as receipt:
            if (database := sqlite_file(self.settings)) and not database.exists():
                receipt.mlflow_run, receipt.recorded = None, {}
            yield receipt

    def _unrecorded(self, receipt: Receipt) -> dict[str, str]:
        """The stages that MLflow lacks, each with the note to make once it has them.

        A change of `tracking.share_examples` has each stage recorded again, which replaces the report.
        """
        suffix = " with examples" if self.settings.tracking.share_examples else ""
        notes = {stage: key + suffix for stage, key in receipt.stages.items()}
        return {stage: note for stage, note in notes.items() if receipt.recorded.get(stage) != note}

    def _send(self, receipt: Receipt) -> str:
        """Bring the MLflow run up to the receipt, and return its id. A run that someone deleted is replaced."""
        settings = self.settings
        with mlflow_client(settings) as client:
            run = find_run(client, receipt.mlflow_run)
            if run is None or run.lifecycle_stage != "active":
                name = f"{settings.select.method} {settings.select.share * 100:g}%"
                run = start_run(client, settings, name, receipt.ticket)
                receipt.mlflow_run, receipt.mlflow_experiment, receipt.recorded = run.run_id, run.experiment_id, {}
            for stage, note in self._unrecorded(receipt).items():
                if artifact := self.store.find(stage, receipt.stages[stage]):
                    _log_stage(client, run, artifact, with_examples=settings.tracking.share_examples)
                    receipt.recorded[stage] = note
            if receipt.status == "RUNNING":
                client.update_run(run.run_id, receipt.status)
            else:
                client.set_terminated(run.run_id, receipt.status)
        return str(run.run_id)


def find_run(client: "MlflowClient", run_id: str | None) -> "RunInfo | None":
    """One that is marked as deleted is still found, until `mlflow gc` removes it."""
    from mlflow import MlflowException

    try:
        return client.get_run(run_id).info if run_id else None
    except MlflowException as error:
        if error.error_code != NOT_FOUND:
            raise
        return None


def start_run(client: "MlflowClient", settings: Settings, name: str, ticket: str | None = None) -> "RunInfo":
    """A run with this `ticket` is taken up if there is one: its id was never noted, or the note is lost."""
    experiment = experiment_id(client, settings)
    begun = client.search_runs([experiment], f"tags.`{TICKET_TAG}` = '{ticket}'") if ticket else []
    tags = {TICKET_TAG: ticket} if ticket else {}
    run = begun[0] if begun else client.create_run(experiment, tags=tags, run_name=name)
    missing = {key: value for key, value in public_settings(settings).items() if key not in run.data.params}
    log_values(client, run.info.run_id, params=missing)
    return run.info


def log_values(
    client: "MlflowClient",
    run_id: str,
    *,
    params: Mapping[str, object] | None = None,
    metrics: Iterable[tuple[str, float, int]] = (),
    tags: Mapping[str, str] | None = None,
) -> None:
    """Each of the `metrics` is a name, a value and a step. No login in a URL gets through."""
    from mlflow.entities import Metric, Param, RunTag

    allowed = [(re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_")), value, step) for name, value, step in metrics]
    now = int(time.time() * 1000)
    client.log_batch(
        run_id,
        metrics=[Metric(name, float(value), now, step) for name, value, step in allowed],
        params=[Param(key, str(redacted(value))) for key, value in (params or {}).items()],
        tags=[RunTag(key, redact(text)) for key, text in (tags or {}).items()],
    )


def _log_stage(client: "MlflowClient", run: "RunInfo", artifact: Artifact, *, with_examples: bool) -> None:
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    stage, summary = artifact.kind, artifact.summary
    metrics = [(name, value, 0) for name, value in numbers_in({stage: summary})]
    if (curves := artifact.path / "log" / "curves.csv").is_file():
        for row in csv.DictReader(curves.read_text(encoding="utf-8").splitlines()):
            step = int(row.pop("step"))
            metrics += [(f"{stage}/{name}", float(value), step) for name, value in row.items() if value]
    texts = {"identity": artifact.key, "path": str(artifact.path)}
    texts |= {name: summary[name] for name in RUN_TEXTS.get(stage, ()) if summary.get(name)}
    log_values(client, run.run_id, metrics=metrics, tags={f"{stage}.{name}": text for name, text in texts.items()})

    names = (RUN_FILES_WITH_EXAMPLES if with_examples else RUN_FILES).get(stage, ())
    if files := [artifact.path / name for name in names if (artifact.path / name).is_file()]:
        with tempfile.TemporaryDirectory() as folder:
            for file in files:
                shutil.copy(file, folder)
            # By address: the client remembers where a run's files were, and a workdir can move.
            get_artifact_repository(run.artifact_uri, client.tracking_uri).log_artifacts(folder, stage)


@dataclass(frozen=True)
class Child:
    name: str
    params: Mapping[str, object]
    metrics: Mapping[str, object]  # numbers, or mappings of them


def log_comparison(settings: Settings, name: str, children: Sequence[Child], files: Sequence[Path] = ()) -> str | None:
    """Returns the parent run's id, or None with tracking off. `files` go to the parent."""
    if not settings.tracking.enabled:
        return None
    with mlflow_client(settings) as client:
        parent = start_run(client, settings, name)
        status = "FAILED"
        try:
            for child in children:
                run = client.create_run(parent.experiment_id, None, {"mlflow.parentRunId": parent.run_id}, child.name)
                metrics = [(metric, value, 0) for metric, value in numbers_in(child.metrics)]
                log_values(client, run.info.run_id, params=child.params, metrics=metrics)
                client.set_terminated(run.info.run_id)
            for file in files:
                client.log_artifact(parent.run_id, str(file))
            status = "FINISHED"
        finally:
            client.set_terminated(parent.run_id, status)
    return str(parent.run_id)
