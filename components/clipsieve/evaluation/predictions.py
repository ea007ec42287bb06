"""Stored predictions: one Parquet file for each benchmark, which says in its metadata what it was measured on."""

import json
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq

from clipsieve.errors import UserError
from clipsieve.readers.catalog import Kind
from clipsieve.readers.records import Task

PREDICTIONS_FORMAT = 1


@dataclass(frozen=True)
class Predictions:
    name: str
    identity: str  # `Benchmark.identity`
    kind: Kind
    task: Task
    metric: str
    rows: pa.Table

    @property
    def mean(self) -> str:
        """The mean that it counts in. Recall and accuracy are on unlike scales, so retrieval is kept apart."""
        return f"{self.kind}_retrieval" if self.task in ("retrieval", "association") else self.kind


def write_predictions(folder: Path, predictions: Predictions) -> None:
    about = {name: value for name, value in vars(predictions).items() if name != "rows"}
    rows = predictions.rows.replace_schema_metadata({"clipsieve": json.dumps({"format": PREDICTIONS_FORMAT} | about)})
    folder.mkdir(parents=True, exist_ok=True)
    pq.write_table(rows, folder / f"{quote(predictions.name, safe='')}.parquet")


def read_predictions(folder: Path) -> dict[str, Predictions]:
    """One model's predictions, by benchmark."""
    found = {}
    for file in sorted(folder.glob("*.parquet")):
        rows = pq.read_table(file)
        about = json.loads((rows.schema.metadata or {}).get(b"clipsieve", "{}"))
        if about.pop("format", None) != PREDICTIONS_FORMAT:
            raise UserError(f"{file} does not hold predictions that this clipsieve can read; evaluate the model again")
        found[about["name"]] = Predictions(rows=rows, **about)
    if not found:
        raise UserError(f"{folder} holds no predictions; name a folder under an evaluate stage's predictions/")
    return found
