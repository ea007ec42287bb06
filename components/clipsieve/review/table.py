"""The table of pairs as the page filters and sorts it. It is mapped from a file, so unused columns cost no memory."""

import json
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from clipsieve.errors import UserError
from clipsieve.report.cards import shared_folder

TABLE_FORMAT = 2
WORDS, ROWS_PER_PART = "clipsieve.words", 2**17
BARS, TAIL = 32, 0.005
SAMPLE = 20_000  # rows from which a column's kind and spread are judged
MOST_CHOICES, FEW_NUMBERS = 100, 10


class ColumnFilter(BaseModel, extra="forbid"):
    low: float | None = None
    high: float | None = None
    values: list[str] = []
    text: str = ""


def write_table(out: Path, pairs: pa.Table, pool_path: str, order: np.ndarray, flags: np.ndarray) -> None:
    """With one more column for the search by words, which takes a third of the time that its three parts would."""
    np.savez(out / "attention.npz", order=order.astype(np.int32), flags=flags)
    folder, line = shared_folder(pairs["origin"][0].as_py(), pool_path), pa.scalar("\n", pa.large_string())
    with pa.ipc.new_file(out / "pairs.arrow", pairs.schema.append(pa.field(WORDS, line.type))) as file:
        for part in pairs.unify_dictionaries().to_batches(ROWS_PER_PART):
            # Or a search for "chest" would find every pair under /data/chest.
            origin = pc.replace_substring(part["origin"], folder, "", max_replacements=1)
            words = pc.binary_join_element_wise(part["caption"], origin, part["uid"], line, null_handling="replace")
            file.write_batch(part.append_column(WORDS, words))


class PairTable:
    def __init__(self, folder: Path) -> None:
        self.pairs = pairs = pa.ipc.open_file(pa.memory_map(str(folder / "pairs.arrow"))).read_all()
        with np.load(folder / "attention.npz") as attention:
            self.by_worth, self.flags = attention["order"], attention["flags"]
        scores, self.pool_columns = (
            json.loads(pairs.schema.metadata[name]) for name in (b"clipsieve.scores", b"clipsieve.pool_columns")
        )
        self.scores: list[str] = ["score", *scores]
        plain = [name for name in self.pool_columns if not _is_opaque(pairs[name].type)]
        self.filterable = ["rank", *self.scores, "origin", *plain]

        reasons = pairs["reason"].combine_chunks()
        self.reason_names: list[str] = reasons.dictionary.to_pylist()
        self.reasons = reasons.indices.to_numpy()  # of each row, as a place among the names
        self.ascending = lru_cache(maxsize=4)(self._ascending)
        self.spread = lru_cache(maxsize=None)(self._spread)

    def __len__(self) -> int:
        return len(self.pairs)

    def records(self, rows: np.ndarray | list[int], columns: list[str] | None = None) -> list[dict[str, Any]]:
        # Not `take`, which first joins all chunks of each column.
        pairs = self.pairs.select(columns) if columns else self.pairs
        return [pairs.slice(row, 1).to_pylist()[0] for row in rows]

    def places_among(self, uids: list[str]) -> np.ndarray:
        """For each row, the place of its uid among these, or else the place after the last."""
        return np.asarray(pc.index_in(self.pairs["uid"], pa.array(uids, pa.large_string())).fill_null(len(uids)))

    def with_words(self, words: list[str]) -> np.ndarray:
        """A mask of the pairs that have each word in their caption, origin or uid, in any letter case."""
        mask, left = np.ones(len(self), bool), self.pairs[WORDS]
        # Longer words are rarer, and each word is looked for only where those before it were found.
        for place, word in enumerate(sorted(words, key=len, reverse=True), 1):
            mask[mask.copy()] = found = _contains(left, word)
            left = left.filter(found) if place < len(words) else left
        return mask

    def passing(self, name: str, wanted: ColumnFilter) -> np.ndarray:
        mask = np.ones(len(self), bool)
        if wanted.low is not None:
            mask &= self.numbers(name) >= wanted.low
        if wanted.high is not None:
            mask &= self.numbers(name) <= wanted.high
        if wanted.values:
            mask &= np.asarray(pc.is_in(_as_text(self._column(name)), pa.array(wanted.values)))
        if wanted.text:
            mask &= _contains(_as_text(self._column(name)), wanted.text)
        return mask

    def numbers(self, name: str) -> np.ndarray:
        """NaN where a value is missing."""
        if (numbers := _as_numbers(self._column(name))) is None:
            raise UserError(f"{name} does not hold numbers")
        return numbers

    def describe(self, name: str) -> dict[str, Any]:
        """What the page needs to offer a filter: a range of numbers, a few values to choose from, or a text box."""
        column = self._column(name)
        is_measure = name in ("rank", *self.scores) or pa.types.is_floating(column.type)
        distinct = pc.count_distinct(_as_text(column[:SAMPLE])).as_py()
        if (is_measure or distinct > FEW_NUMBERS) and _as_numbers(column) is not None and len(self.spread(name)):
            low, high = np.quantile(self.spread(name), [TAIL, 1 - TAIL]).tolist()
            heights = np.histogram(self.spread(name).clip(low, high), BARS, (low, high))[0]
            return {"name": name, "kind": "range", "low": low, "high": high, "heights": heights.tolist()}
        if distinct <= MOST_CHOICES and len(counts := pc.value_counts(_as_text(column))) <= MOST_CHOICES:
            values = sorted((count["values"], count["counts"]) for count in counts.to_pylist())
            return {"name": name, "kind": "values", "values": values}
        return {"name": name, "kind": "text"}

    def _column(self, name: str) -> pa.ChunkedArray:
        if name not in self.filterable:
            raise UserError(f"there is no column {name} to filter or sort by")
        return self.pairs[name]

    def _ascending(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The rows that have a value, in its order, and then those that have none."""
        numbers = self.numbers(name)
        rows, missing = np.arange(len(self), dtype=np.int32), np.isnan(numbers)
        return rows[~missing][np.argsort(numbers[~missing])], rows[missing]

    def _spread(self, name: str) -> np.ndarray:
        """A sorted sample of the column's values."""
        numbers = self.numbers(name)
        numbers = numbers[np.isfinite(numbers)]
        return np.sort(numbers[:: len(numbers) // SAMPLE + 1]).astype(float)


def _is_opaque(kind: pa.DataType) -> bool:
    return bool(pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.cast(pa.large_string()).fill_null("")


def _as_numbers(column: pa.ChunkedArray) -> np.ndarray | None:
    """Text counts if all of it reads as numbers, as in a CSV file's column of ages."""
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return np.asarray(column, float)
    text = pc.utf8_trim_whitespace(_as_text(column))
    with suppress(pa.ArrowInvalid):
        return np.asarray(pc.if_else(pc.equal(text, ""), None, text).cast(pa.float64()))
    return None


def _contains(column: pa.ChunkedArray, text: str) -> np.ndarray:
    return np.asarray(pc.match_substring(column, text, ignore_case=True).fill_null(False))
