"""Which MLflow the settings name, and a client for it. MLflow is slow to import, so only the client does that."""

import logging
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from clipsieve.errors import ServiceError, UserError, redact
from clipsieve.settings import Settings
from clipsieve.store.artifacts import Store

if TYPE_CHECKING:
    from mlflow import MlflowClient

NOT_FOUND = "RESOURCE_DOES_NOT_EXIST"
TICKET_TAG = "clipsieve.ticket"  # on each run of the pipeline
FILES_FOLDER = "mlflow"  # beside the database, where there is no server
ADVICE = {
    "UNAUTHENTICATED": "refused the login; set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD",
    "PERMISSION_DENIED": "denied access; the account needs EDIT on tracking.experiment and on the model publish.name",
}


def default_database(settings: Settings) -> Path:
    return settings.workdir.expanduser().resolve() / "mlflow.db"


def tracking_uri(settings: Settings) -> str:
    file = str(default_database(settings)).replace("%", "%25").replace("?", "%3F")
    return settings.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{file}"


def has_server(settings: Settings) -> bool:
    return tracking_uri(settings).startswith(("http", "databricks"))


def sqlite_file(settings: Settings) -> Path | None:
    uri = tracking_uri(settings)
    return Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0])) if uri.startswith("sqlite:///") else None


def tracking_identity(settings: Settings) -> str:
    """Which MLflow this is. The workdir's own stays the same one wherever the workdir is moved."""
    database = sqlite_file(settings)
    is_own = database is not None and database.resolve() == default_database(settings).resolve()
    return "workdir" if is_own else redact(tracking_uri(settings))


def local_path(uri: str) -> Path | None:
    parts = urlsplit(uri)
    return Path(unquote(parts.path)) if parts.scheme in ("file", "") else None


@contextmanager
def mlflow_client(settings: Settings) -> Iterator["MlflowClient"]:
    """A client for the runs and the registry. Its failures leave the block as a ServiceError, or a UserError."""
    from mlflow import MlflowClient, MlflowException
    from requests import RequestException
    from sqlalchemy.exc import SQLAlchemyError

    uri = tracking_uri(settings)
    if not re.match(r"(https?|sqlite|postgresql|mysql|mssql)(\+\w+)?://|databricks", uri):
        raise UserError(
            redact(f"{uri} is not an MLflow address; set tracking.uri to http://HOST:PORT or sqlite:///FILE")
        )
    logging.getLogger("mlflow").setLevel(logging.WARNING)
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")  # its own default waits four minutes on a dead server
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    try:
        with Store(settings.workdir).lock("mlflow", "schema"):  # two first runs would both create the tables
            client = MlflowClient(uri, registry_uri=uri)
            if tracking_identity(settings) == "workdir":
                _follow_move(client, settings)
        yield client
    except (MlflowException, RequestException, SQLAlchemyError, sqlite3.Error) as error:
        if advice := ADVICE.get(getattr(error, "error_code", "")):  # a retry would only be refused again
            raise UserError(redact(f"MLflow at {uri} {advice}")) from None
        raise ServiceError(redact(f"MLflow at {uri} failed: {error}")) from None
    except Exception as error:
        if not type(error).__module__.startswith("boto"):  # which is installed only where there is an S3
            raise
        raise ServiceError(redact(f"the S3 that holds the files of MLflow at {uri} failed: {error}")) from None


def experiment_id(client: "MlflowClient", settings: Settings) -> str:
    name = settings.tracking.experiment
    with Store(settings.workdir).lock("mlflow", "experiment"):
        if experiment := client.get_experiment_by_name(name):
            if experiment.lifecycle_stage != "active":
                raise UserError(f"the MLflow experiment {name} was deleted; restore it, or change tracking.experiment")
            return str(experiment.experiment_id)
        # A server keeps files where it was told to. Without one, MLflow would put them in the current folder.
        files = (sqlite_file(settings) or default_database(settings)).resolve().with_name(FILES_FOLDER)
        return client.create_experiment(name, artifact_location=None if has_server(settings) else files.as_uri())


def _follow_move(client: "MlflowClient", settings: Settings) -> None:
    """Point the database of a workdir that was moved or copied at the files beside it."""
    from mlflow.entities import ViewType

    database = default_database(settings)
    here = database.with_name(FILES_FOLDER)
    for experiment in client.search_experiments(ViewType.ALL):
        former = local_path(experiment.artifact_location or "")
        if former is None or former == here or former.name != FILES_FOLDER:
            continue
        if former.exists() and not here.exists():  # the database came alone, and its files stayed behind
            continue
        our_runs = client.search_runs([experiment.experiment_id], f"tags.`{TICKET_TAG}` != ''", ViewType.ALL, 1)
        if not our_runs and experiment.name != settings.tracking.experiment:  # the user's own, in a shared database
            continue
        # MLflow records absolute paths, and has no call that changes them.
        with closing(sqlite3.connect(database, timeout=30)) as connection, connection:
            of_versions = ("model_versions", "source"), ("model_versions", "storage_location")
            for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri"), *of_versions):
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE instr({column} || '/', :old || '/') = 1",
                    {"old": experiment.artifact_location, "new": here.as_uri()},
                )
