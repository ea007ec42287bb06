"""Settings of MLflow."""

from clipsieve.pipeline.config.section import Section


class Tracking(Section):
    enabled: bool = True
    """Whether MLflow records runs and registers models."""
    uri: str | None = None
    """An MLflow server or database. Unset: `MLFLOW_TRACKING_URI`, or else `mlflow.db` in the workdir."""
    experiment: str = "clipsieve"
    """The experiment that holds the runs."""
