"""A comparison in MLflow: one parent run, with a child run for each thing compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from clipsieve.settings import Settings


@dataclass(frozen=True)
class Child:
    name: str
    params: Mapping[str, object]
    metrics: Mapping[str, object]  # numbers, or mappings of them


def log_comparison(settings: Settings, name: str, children: Sequence[Child], files: Sequence[Path] = ()) -> str | None:
    """Returns the parent run's id, or None with tracking off. `files` go to the parent."""
    if not settings.tracking.enabled:
        return None
    from clipsieve.registry import mlflow_log

    with mlflow_log.mlflow_client(settings) as client:
        parent = mlflow_log.start_run(client, settings, name)
        status = "FAILED"
        try:
            for child in children:
                run = client.create_run(parent.experiment_id, None, {"mlflow.parentRunId": parent.run_id}, child.name)
                mlflow_log.log_params(client, run.info.run_id, child.params)
                mlflow_log.log_numbers(client, run.info.run_id, child.metrics)
                client.set_terminated(run.info.run_id)
            for file in files:
                client.log_artifact(parent.run_id, str(file))
            status = "FINISHED"
        finally:
            client.set_terminated(parent.run_id, status)
    return str(parent.run_id)
