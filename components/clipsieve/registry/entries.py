"""What any MLflow run of ours is made of: its name, its values and its datasets. Imports MLflow only when called."""

import json
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from clipsieve.errors import redact
from clipsieve.registry.connection import NOT_FOUND, TICKET_TAG
from clipsieve.settings.public import redacted

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run, RunInfo

TITLE_TAG = "clipsieve.title"  # the part of a name that runs of one kind share
CHANGES_NAMED, CODE_LENGTH = 2, 6
NOT_IN_NAMES = ("workdir", "tracking.", "promote.")


@dataclass(frozen=True)
class Dataset:
    """MLflow learns where the pairs are and how many, and nothing of any one of them."""

    name: str
    context: str  # what the run does with it
    digest: str
    source: str
    rows: int


def find_run(client: "MlflowClient", run_id: str | None) -> "RunInfo | None":
    """One that is marked as deleted is still found, until `mlflow gc` removes it."""
    from mlflow import MlflowException

    try:
        return client.get_run(run_id).info if run_id else None
    except MlflowException as error:
        if error.error_code != NOT_FOUND:
            raise
        return None


def latest_run(client: "MlflowClient", experiment: str, tag: str, value: str) -> "Run | None":
    return next(iter(client.search_runs([experiment], f"tags.`{tag}` = '{value}'", max_results=1)), None)


def start_run(
    client: "MlflowClient",
    experiment: str,
    title: str,
    ticket: str,
    params: Mapping[str, object],
    *,
    first_is_plain: bool = False,
) -> "RunInfo":
    """A run with this `ticket` is taken up if there is one: its id was never noted, or the note is lost.

    A new one is named by its title, by what has changed since the last run of that title, and by its ticket's code.
    """
    if (run := latest_run(client, experiment, TICKET_TAG, ticket)) is None:
        last = latest_run(client, experiment, TITLE_TAG, title)
        changes = _changes(last.data.params if last else {}, params)
        name = title if first_is_plain and not last else f"{', '.join([title, *changes])} {code_of(ticket)}"
        run = client.create_run(experiment, tags={TICKET_TAG: ticket, TITLE_TAG: title}, run_name=name)
    missing = {key: value for key, value in params.items() if key not in run.data.params}
    log_values(client, run.info.run_id, params=missing)
    return run.info


def code_of(ticket: str) -> str:
    return f"({ticket[:CODE_LENGTH]})"


def _changes(before: Mapping[str, str], params: Mapping[str, object]) -> list[str]:
    """A value is shown if it is a number or one plain word, so that no path or sentence gets into a name."""
    changes = []
    for key, value in params.items():
        text = _as_param(value)
        if before.get(key, text) != text and not key.startswith(NOT_IN_NAMES):
            is_plain = isinstance(value, int | float) or re.fullmatch(r"[a-z_]{1,24}", text)
            changes.append(f"{key}={text}" if is_plain else f"no {key}" if value is None else f"other {key}")
    return changes[:CHANGES_NAMED]


def _as_param(value: object) -> str:
    return str(redacted(value))


def log_values(
    client: "MlflowClient",
    run_id: str,
    *,
    params: Mapping[str, object] | None = None,
    metrics: Iterable[tuple[str, float, int]] = (),
    tags: Mapping[str, str] | None = None,
) -> None:
    """Each of the `metrics` is a name, a value and a step. No login in a URL gets through."""
    from mlflow.entities import Metric, Param, RunTag

    allowed = [(re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_")), value, step) for name, value, step in metrics]
    now = int(time.time() * 1000)
    client.log_batch(
        run_id,
        metrics=[Metric(name, float(value), now, step) for name, value, step in allowed],
        params=[Param(key, _as_param(value)) for key, value in (params or {}).items()],
        tags=[RunTag(key, redact(text)) for key, text in (tags or {}).items()],
    )


def log_datasets(client: "MlflowClient", run_id: str, datasets: Iterable[Dataset]) -> None:
    from mlflow import entities

    inputs = []
    for dataset in datasets:
        address = redact(dataset.source)
        scheme = urlsplit(address).scheme if "://" in address else "local"
        kind, source = ("http", {"url": address}) if scheme in ("http", "https") else (scheme, {"uri": address})
        profile = json.dumps({"num_rows": dataset.rows})
        entry = entities.Dataset(dataset.name, dataset.digest, kind, json.dumps(source), profile=profile)
        inputs.append(entities.DatasetInput(entry, [entities.InputTag("mlflow.data.context", dataset.context)]))
    if inputs:
        client.log_inputs(run_id, inputs)
