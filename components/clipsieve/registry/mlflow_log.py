"""Writes settings and stages' results to MLflow."""

import csv
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunInfo, RunTag
from mlflow.exceptions import MlflowException
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache
from requests import RequestException
from sqlalchemy.exc import SQLAlchemyError

from clipsieve.errors import ServiceError, UserError, redact
from clipsieve.registry.local_database import FILES_FOLDER
from clipsieve.registry.runs import default_database, follow_workdir, sqlite_file, tracking_uri
from clipsieve.registry.sharing import run_files, run_texts
from clipsieve.settings import Settings
from clipsieve.settings.public import numbers_in, public_settings, redacted
from clipsieve.store.artifacts import Artifact, Store

NOT_FOUND = "RESOURCE_DOES_NOT_EXIST"


@contextmanager
def mlflow_client(settings: Settings) -> Iterator[MlflowClient]:
    """A client for the runs and the registry. Its failures leave the block as a ServiceError."""
    uri = tracking_uri(settings)
    if not re.match(r"(https?|sqlite|postgresql|mysql|mssql)(\+\w+)?://|databricks", uri):
        raise UserError(
            redact(f"{uri} is not an MLflow address; set tracking.uri to http://HOST:PORT or sqlite:///FILE")
        )
    logging.getLogger("mlflow").setLevel(logging.WARNING)
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")  # its own default waits four minutes on a dead server
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    follow_workdir(settings)
    _artifact_repos_cache.clear()  # or this process would go on writing to where a moved run's files were
    try:
        with Store(settings.workdir).lock("mlflow", "schema"):  # two first runs would both create the tables
            client = MlflowClient(uri, registry_uri=uri)
        yield client
    except (MlflowException, RequestException, SQLAlchemyError) as error:
        raise ServiceError(redact(f"MLflow at {uri} failed: {error}")) from None


def experiment_id(client: MlflowClient, settings: Settings) -> str:
    name = settings.tracking.experiment
    with Store(settings.workdir).lock("mlflow", "experiment"):
        if experiment := client.get_experiment_by_name(name):
            if experiment.lifecycle_stage != "active":
                raise UserError(f"the MLflow experiment {name} was deleted; restore it, or change tracking.experiment")
            return str(experiment.experiment_id)
        # A server keeps files where it was told to. Without one, MLflow would put them in the current folder.
        has_server = tracking_uri(settings).startswith(("http", "databricks"))
        files = (sqlite_file(settings) or default_database(settings)).resolve().with_name(FILES_FOLDER)
        return client.create_experiment(name, artifact_location=None if has_server else files.as_uri())


def start_run(client: MlflowClient, settings: Settings, name: str, ticket: str | None = None) -> RunInfo:
    """A run with this `ticket` is taken up if there is one: its id was never noted, or the note is lost."""
    experiment, tags = experiment_id(client, settings), {"clipsieve.ticket": ticket} if ticket else {}
    begun = client.search_runs([experiment], f"tags.`clipsieve.ticket` = '{ticket}'") if ticket else []
    run = begun[0] if begun else client.create_run(experiment, tags=tags, run_name=name)
    missing = {key: it for key, it in public_settings(settings).items() if key not in run.data.params}
    log_params(client, run.info.run_id, missing)
    return run.info


def lifecycle_stage(client: MlflowClient, run_id: str) -> str | None:
    """`active`, `deleted`, or None once `mlflow gc` has removed the run."""
    try:
        return str(client.get_run(run_id).info.lifecycle_stage)
    except MlflowException as error:
        if error.error_code != NOT_FOUND:
            raise
        return None


def set_status(client: MlflowClient, run_id: str, status: str) -> None:
    if status == "RUNNING":
        client.update_run(run_id, status)
    else:
        client.set_terminated(run_id, status)


def log_params(client: MlflowClient, run_id: str, params: Mapping[str, object]) -> None:
    client.log_batch(run_id, params=[Param(key, str(redacted(value))) for key, value in params.items()])


def log_numbers(client: MlflowClient, run_id: str, values: Mapping[str, object]) -> None:
    _log_metrics(client, run_id, ((name, value, 0) for name, value in numbers_in(values)))


def log_stage(client: MlflowClient, run_id: str, artifact: Artifact, *, with_examples: bool) -> None:
    stage = artifact.kind
    log_numbers(client, run_id, {stage: artifact.summary})
    _log_metrics(client, run_id, _curves(artifact.path / "log" / "curves.csv", stage))
    tags = {"identity": artifact.key, "path": str(artifact.path)} | run_texts(artifact)
    client.log_batch(run_id, tags=[RunTag(f"{stage}.{name}", redact(text)) for name, text in tags.items()])
    if files := run_files(artifact, with_examples=with_examples):
        with tempfile.TemporaryDirectory() as folder:
            for file in files:
                shutil.copy(file, folder)
            client.log_artifacts(run_id, folder, stage)


def metric_name(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))


def _log_metrics(client: MlflowClient, run_id: str, values: Iterable[tuple[str, float, int]]) -> None:
    now = int(time.time() * 1000)
    client.log_batch(
        run_id, metrics=[Metric(metric_name(name), float(value), now, step) for name, value, step in values]
    )


def _curves(file: Path, prefix: str) -> Iterator[tuple[str, float, int]]:
    if file.is_file():
        for row in csv.DictReader(file.read_text(encoding="utf-8").splitlines()):
            step = int(row.pop("step"))
            yield from ((f"{prefix}/{name}", float(value), step) for name, value in row.items() if value)
