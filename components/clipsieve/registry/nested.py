"""A comparison in MLflow: one parent run, with a child run for each thing compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from clipsieve.registry.connection import mlflow_client
from clipsieve.registry.runs import log_values, start_run
from clipsieve.settings import Settings
from clipsieve.settings.public import numbers_in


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
