"""Writes settings and stages' results to MLflow."""

import csv
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from clipsieve.errors import ServiceError, redact
from clipsieve.pipeline.config import Settings
from clipsieve.pipeline.config.load import flatten
from clipsieve.pipeline.store import Artifact, Store
from clipsieve.tracking.runs import default_database, tracking_uri


@contextmanager
def mlflow_client(settings: Settings) -> Iterator[MlflowClient]:
    """A client for the runs and the registry. Its failures leave the block as a ServiceError."""
    uri = tracking_uri(settings)
    logging.getLogger("mlflow").setLevel(logging.WARNING)
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")  # its own default waits four minutes on a dead server
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    try:
        with Store(settings.workdir).lock("mlflow", "schema"):  # two first runs would both create the tables
            client = MlflowClient(uri, registry_uri=uri)
        yield client
    except MlflowException as error:
        raise ServiceError(redact(f"MLflow at {uri} failed: {error.message}")) from None


def experiment_id(client: MlflowClient, settings: Settings) -> str:
    name = settings.tracking.experiment
    with Store(settings.workdir).lock("mlflow", "experiment"):
        if experiment := client.get_experiment_by_name(name):
            return str(experiment.experiment_id)
        # A server keeps files where it was told to. Without one, MLflow would put them in the current folder.
        has_server = tracking_uri(settings).startswith(("http", "databricks"))
        files = None if has_server else default_database(settings).with_name("mlflow").as_uri()
        return client.create_experiment(name, artifact_location=files)


def start_run(settings: Settings) -> str:
    with mlflow_client(settings) as client:
        name = f"{settings.select.method} {settings.select.fraction * 100:g}%"
        run_id = client.create_run(experiment_id(client, settings), run_name=name).info.run_id
        values = flatten(settings.model_dump(mode="json"))
        client.log_batch(run_id, params=[Param(key, redact(str(value))) for key, value in values.items()])
        return str(run_id)


def log_stage(settings: Settings, run_id: str, artifact: Artifact) -> None:
    stage, now = artifact.kind, int(time.time() * 1000)
    values = [(name, value, 0) for name, value in _numbers(artifact.summary, stage)]
    values += _curves(artifact.path / "log" / "curves.csv", stage)
    tags = {"identity": artifact.key, "path": artifact.path}
    tags |= {name: value for name, value in artifact.summary.items() if isinstance(value, str)}
    with mlflow_client(settings) as client:
        client.log_batch(
            run_id,
            metrics=[Metric(metric_name(name), value, now, step) for name, value, step in values],
            tags=[RunTag(metric_name(f"{stage}.{name}"), redact(str(value))) for name, value in tags.items()],
        )
        if (artifact.path / "log").is_dir():
            client.log_artifacts(run_id, str(artifact.path / "log"), stage)
        client.set_terminated(run_id)  # any stage may be the last that this run is asked for


def metric_name(name: str) -> str:
    return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))


def _numbers(summary: Mapping[str, object], prefix: str) -> Iterator[tuple[str, float]]:
    for name, value in summary.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}/{name}")
        elif isinstance(value, int | float):
            yield f"{prefix}/{name}", float(value)


def _curves(file: Path, prefix: str) -> Iterator[tuple[str, float, int]]:
    if file.is_file():
        for row in csv.DictReader(file.read_text(encoding="utf-8").splitlines()):
            step = int(row.pop("step"))
            yield from ((f"{prefix}/{name}", float(value), step) for name, value in row.items() if value)
