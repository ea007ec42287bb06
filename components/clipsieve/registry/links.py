"""Links into MLflow's pages. Each is None where no server is known to show them. Imports no MLflow."""

import os
from urllib.parse import quote

from clipsieve.errors import MLFLOW_VIEW, redact
from clipsieve.registry.connection import tracking_identity, tracking_uri
from clipsieve.settings import Settings
from clipsieve.store.artifacts import key_of


def experiment_url(settings: Settings, experiment: str) -> str | None:
    """The table of the runs in the experiment with this id."""
    return _page(settings, f"experiments/{experiment}/runs")


def run_url(settings: Settings, experiment: str, run: str) -> str | None:
    return _page(settings, f"experiments/{experiment}/runs/{run}")


def report_url(run_page: str) -> str:
    """The copy of the report among a run's files, given the run's own link."""
    return f"{run_page.removesuffix(MLFLOW_VIEW)}/artifacts/report/report.html{MLFLOW_VIEW}"


def version_url(settings: Settings, number: int) -> str | None:
    """A version of the model `publish.name`."""
    return _page(settings, f"models/{quote(settings.publish.name)}/versions/{number}")


def server_variable(settings: Settings) -> str:
    """Where `clipsieve up` tells its tasks of the server that shows this database. A run on another finds nothing."""
    return f"CLIPSIEVE_MLFLOW_UI_{key_of(tracking_identity(settings))}"


def _page(settings: Settings, page: str) -> str | None:
    server = settings.tracking.ui_url or os.environ.get(server_variable(settings)) or tracking_uri(settings)
    return f"{redact(server).rstrip('/')}/#/{page}{MLFLOW_VIEW}" if server.startswith("http") else None
