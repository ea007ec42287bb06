"""Stored predictions: one Parquet file for each benchmark, which says in its metadata what it was measured on."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clipsieve.errors import UserError
from clipsieve.features.groups import units
from clipsieve.readers.catalog import Kind
from clipsieve.readers.records import Task
from clipsieve.store.artifacts import key_of

PREDICTIONS_FORMAT = 1


@dataclass(frozen=True)
class Predictions:
    name: str
    identity: str  # `Benchmark.identity`; and, where they matter, the decoder's revision and who shares a patient
    kind: Kind
    task: Task
    metric: str
    rows: pa.Table

    @property
    def mean(self) -> str:
        """The mean that it counts in. Recall and accuracy are on unlike scales, so retrieval is kept apart."""
        return f"{self.kind}_retrieval" if self.task in ("retrieval", "association") else self.kind

    @property
    def patients(self) -> np.ndarray | None:
        """A number for each row, from 0. An image without a patient has one to itself."""
        return self.rows["patient"].to_numpy() if "patient" in self.rows.column_names else None

    def with_patients(self, hashes: np.ndarray) -> "Predictions":
        """Only their numbers are kept, since predictions leave the workdir. A lone id is taken for a placeholder."""
        numbers = units(hashes)
        if not (hashes.any() and numbers.any()) or self.task == "association":
            return self
        identity = self.identity if numbers[-1] == len(numbers) - 1 else key_of(self.identity, numbers.tolist())
        return replace(self, identity=identity, rows=self.rows.append_column("patient", pa.array(numbers)))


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
