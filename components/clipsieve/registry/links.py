"""Links into MLflow's pages. Each is None where no server is known to show them. Imports no MLflow."""

from urllib.parse import quote

from clipsieve.errors import MLFLOW_VIEW, redact
from clipsieve.registry.connection import tracking_uri
from clipsieve.settings import Settings


def experiment_url(settings: Settings, experiment: str) -> str | None:
    """The table of the runs in the experiment with this id."""
    return _page(settings, f"experiments/{experiment}/runs")


def run_url(settings: Settings, experiment: str, run: str) -> str | None:
    return _page(settings, f"experiments/{experiment}/runs/{run}")


def version_url(settings: Settings, number: int) -> str | None:
    """A version of the model `publish.name`."""
    return _page(settings, f"models/{quote(settings.publish.name)}/versions/{number}")


def _page(settings: Settings, page: str) -> str | None:
    server = settings.tracking.ui_url or tracking_uri(settings)
    return f"{redact(server).rstrip('/')}/#/{page}{MLFLOW_VIEW}" if server.startswith("http") else None
