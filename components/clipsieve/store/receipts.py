"""Run receipts: `WORKDIR/runs/KEY.json` says which artifacts a run used, and which of them MLflow has recorded.

`gc` keeps what they name. They also spare a cached stage from asking MLflow, and let a rerun record what an outage
made it miss.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel, ValidationError

from clipsieve.store.artifacts import Store, key_of, read_record, write_whole

RECEIPT_FORMAT = 1
RECEIPTS_FOLDER = "runs"


class Receipt(BaseModel):
    format: int = RECEIPT_FORMAT
    stages: dict[str, str]  # the key of each finished stage
    recorded: dict[str, str] = {}  # those of them that the MLflow run holds
    unfinished: dict[str, str] = {}  # the status of each stage that was begun
    awaited: list[str] = []  # the stages that are still to come
    shown: str = "FINISHED"  # the status that MLflow was last given
    ticket: str = ""  # finds the MLflow run while its id is not noted
    mlflow_run: str | None = None
    mlflow_experiment: str | None = None

    @property
    def status(self) -> str:
        """Stages run side by side, and one that ends well must not hide one that did not."""
        between_stages = "RUNNING" if self.awaited else "FINISHED"
        return min(self.unfinished.values(), key=("FAILED", "KILLED", "RUNNING").index, default=between_stages)

    def save(self, path: Path) -> None:
        write_whole(path, self.model_dump_json(indent=1))


def read_receipt(path: Path) -> Receipt | None:
    """None if it is missing or damaged."""
    try:
        return Receipt.model_validate(read_record(path, RECEIPT_FORMAT))
    except ValidationError:
        return None


@contextmanager
def open_receipt(store: Store, key: str) -> Iterator[Receipt]:
    """A run's receipt, locked. It is saved even if the block fails, so what reached MLflow is not sent twice."""
    path = store.workdir / RECEIPTS_FOLDER / f"{key}.json"
    with store.lock("run", key):
        # One that is lost gets the same ticket again, and so leads to the same MLflow run.
        receipt = read_receipt(path) or Receipt(stages={}, ticket=key_of(key, store.workdir))
        try:
            yield receipt
        finally:
            receipt.save(path)
