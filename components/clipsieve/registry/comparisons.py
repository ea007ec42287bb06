"""A comparison in MLflow: one run with its settings and files, and a nested run for each row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from clipsieve.registry.connection import experiment_id, mlflow_client
from clipsieve.registry.entries import Dataset, code_of, log_datasets, log_values, start_run
from clipsieve.registry.links import run_url
from clipsieve.registry.sharing import COMPARISON_FILES
from clipsieve.settings import Settings
from clipsieve.settings.public import numbers_in
from clipsieve.store.artifacts import Store

TITLE = "compare"
PARENT_TAG = "mlflow.parentRunId"


@dataclass(frozen=True)
class Child:
    name: str
    params: Mapping[str, object]
    metrics: Mapping[str, object]  # numbers, or mappings of them


def log_comparison(
    settings: Settings,
    folder: Path,
    params: Mapping[str, object],
    datasets: Sequence[Dataset],
    children: Sequence[Child],
) -> str | None:
    """Log the stored comparison in `folder`, as far as MLflow lacks it. Returns the link to its run."""
    ticket = folder.name
    with mlflow_client(settings) as client, Store(settings.workdir).lock("run", ticket):
        parent = start_run(client, experiment_id(client, settings), TITLE, ticket, params, first_is_plain=True)
        experiment, url = parent.experiment_id, run_url(settings, parent.experiment_id, parent.run_id)
        if parent.status == "FINISHED":
            return url
        status = "FAILED"
        try:
            nested = client.search_runs([experiment], f"tags.`{PARENT_TAG}` = '{parent.run_id}'")
            begun = {run.info.run_name: run for run in nested}
            for child in children:
                name = child.name if parent.run_name == TITLE else f"{child.name} {code_of(ticket)}"
                run = (begun.get(name) or client.create_run(experiment, None, {PARENT_TAG: parent.run_id}, name)).info
                if run.status != "FINISHED":
                    metrics = [(metric, value, 0) for metric, value in numbers_in(child.metrics)]
                    log_values(client, run.run_id, params=child.params, metrics=metrics)
                    client.set_terminated(run.run_id)
            log_datasets(client, parent.run_id, datasets)
            for name in COMPARISON_FILES:
                client.log_artifact(parent.run_id, str(folder / name))
            status = "FINISHED"
        finally:
            client.set_terminated(parent.run_id, status)
    return url
