"""Settings of MLflow."""

from pydantic import Field

from clipsieve.settings.section import Section


class Tracking(Section):
    enabled: bool = True
    """Whether MLflow records runs and registers models."""
    uri: str | None = None
    """An MLflow server or database. Unset: `MLFLOW_TRACKING_URI`, or else `mlflow.db` in the workdir."""
    ui_url: str | None = None
    """The server's address in a browser, for links, where that differs from `tracking.uri`."""
    experiment: str = Field("clipsieve", min_length=1)
    """The experiment that holds the runs."""
    share_examples: bool = False
    """Whether your pairs may leave the workdir: the whole report for MLflow, and the prototypes' captions for DVC."""
