"""The pipeline's runs: their settings, each stage's results, and their status. A recorded stage imports no MLflow."""

import csv
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from clipsieve.errors import ServiceError, UserError
from clipsieve.registry.connection import experiment_id, mlflow_client, sqlite_file
from clipsieve.registry.entries import Dataset, find_run, log_datasets, log_values, start_run
from clipsieve.registry.links import experiment_url, run_url
from clipsieve.registry.sharing import RUN_FILES, RUN_FILES_WITH_EXAMPLES, RUN_TEXTS
from clipsieve.settings import Settings
from clipsieve.settings.public import numbers_in, public_settings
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
    datasets_of: Callable[[Artifact], list[Dataset]]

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

    def experiment_url(self) -> str | None:
        with self._receipt() as receipt:
            return experiment_url(self.settings, receipt.mlflow_experiment) if receipt.mlflow_experiment else None

    def expect(self, stages: Collection[str]) -> None:
        """Once it has begun, the run stays RUNNING until all these have finished, whichever process does them."""
        with self._receipt() as receipt:
            if awaited := [stage for stage in stages if stage not in receipt.stages]:
                receipt.awaited = awaited

    @contextmanager
    def running(self, stages: Collection[str]) -> Iterator[None]:
        """`expect` in a process that does them all, so that a fault between two of them ends the run too."""
        self.expect(stages)
        try:
            yield
        except BaseException as error:
            with suppress(ServiceError, UserError, OSError), self._receipt() as receipt:
                awaited, receipt.awaited = receipt.awaited, []
                if self.settings.tracking.enabled and awaited and receipt.shown == "RUNNING" and not receipt.unfinished:
                    receipt.unfinished[awaited[0]] = _status_after(error)
                    self._send(receipt)
            raise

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
            with suppress(ServiceError, UserError):  # the stage's own fault is the one to report
                set_status(_status_after(error))
            raise

    def record(self, artifact: Artifact) -> None:
        """Note a finished stage."""
        stage = artifact.kind
        with self._receipt() as receipt:
            receipt.stages[stage] = artifact.key
            receipt.awaited = [other for other in receipt.awaited if other != stage]
            if receipt.unfinished.pop(stage, None):
                receipt.recorded.pop(stage, None)
            is_outdated = receipt.shown not in ("FINISHED", receipt.status)
            if self.settings.tracking.enabled and (is_outdated or stage in self._unrecorded(receipt)):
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
                title, params = f"{settings.select.method} {settings.select.share * 100:g}%", public_settings(settings)
                run = start_run(client, experiment_id(client, settings), title, receipt.ticket, params)
                receipt.mlflow_run, receipt.mlflow_experiment, receipt.recorded = run.run_id, run.experiment_id, {}
            for stage, note in self._unrecorded(receipt).items():
                if artifact := self.store.find(stage, receipt.stages[stage]):
                    _log_stage(client, run, artifact, with_examples=settings.tracking.share_examples)
                    log_datasets(client, run.run_id, self.datasets_of(artifact))
                    receipt.recorded[stage] = note
            if receipt.status == "RUNNING":
                client.update_run(run.run_id, receipt.status)
            else:
                client.set_terminated(run.run_id, receipt.status)
            receipt.shown = receipt.status
        return str(run.run_id)


def _status_after(error: BaseException) -> str:
    return "FAILED" if isinstance(error, Exception) else "KILLED"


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
