"""Stored embeddings in DataComp's layout: `N.parquet` with uids and captions, beside `N.npz` with the vectors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from clipsieve.data.pairs import Pair, Skipped
from clipsieve.errors import UserError


@dataclass(frozen=True)
class StoredShard:
    path: Path
    prefix: str
    embedded = True

    @property
    def name(self) -> str:
        return str(self.path)

    def identity(self, digest: Callable[[Path], str]) -> str:
        return f"{digest(self.path)} {digest(self.path.with_suffix('.npz'))} {self.prefix}"

    def count(self) -> int:
        return int(pq.read_metadata(self.path).num_rows)

    def read(self) -> Iterator[Pair | Skipped]:
        """One item for each row of `vectors`, in the same order. The pairs have no image."""
        table = pq.read_table(self.path, columns=["uid", "text"])
        for uid, caption in zip(table["uid"].to_pylist(), table["text"].to_pylist(), strict=True):
            yield Pair(str(uid), caption or "", b"", "")

    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        with np.load(self.path.with_suffix(".npz")) as arrays:
            return arrays[f"{self.prefix}_img"], arrays[f"{self.prefix}_txt"]

    def fetch(self, locators: Sequence[str]) -> list[bytes]:
        raise UserError(f"{self.name} holds embeddings, not images; use a pool of images for this")
