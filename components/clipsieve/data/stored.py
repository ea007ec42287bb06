"""Stored embeddings in DataComp's layout: `N.parquet` with uids and captions, beside `N.npz` with the vectors."""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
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

    def check(self) -> None:
        """Reads only the headers."""
        npz = self.path.with_suffix(".npz")
        if not npz.is_file():
            raise UserError(f"{self.name} has no {npz.name} beside it; add it, or unset the `embeddings` setting")
        try:
            columns, rows = pq.read_schema(self.path).names, self.count()
            with zipfile.ZipFile(npz) as arrays:
                found = [name.removesuffix(".npy") for name in arrays.namelist()]
                for name in (f"{self.prefix}_img", f"{self.prefix}_txt"):
                    if name not in found:
                        raise UserError(f"{npz} has no array {name}, only {', '.join(found)}; mend `embeddings`")
                    with arrays.open(f"{name}.npy") as stream:
                        np.lib.format.read_magic(stream)
                        shape, *_ = np.lib.format.read_array_header_1_0(stream)
                    if len(shape) != 2 or shape[0] != rows:
                        raise UserError(f"{name} in {npz} has shape {shape} for {rows} rows; give one vector per row")
        except (pa.ArrowInvalid, zipfile.BadZipFile, ValueError) as error:
            raise UserError(f"{self.name} or its .npz is damaged ({error}); fetch them again") from None
        if missing := {"uid", "text"} - set(columns):
            raise UserError(f"{self.name} has no column {min(missing)}, only {', '.join(columns)}; add it")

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
