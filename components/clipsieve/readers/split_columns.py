"""Finds the column that names each row's split, under whatever heading."""

import re
from collections.abc import Sequence

from clipsieve.errors import UserError
from clipsieve.io.tables import Table, plain
from clipsieve.readers.fields import SPLIT_HINTS, SplitColumn, named_columns, names_for
from clipsieve.readers.flag_columns import flag_columns
from clipsieve.readers.splits import UNKNOWN, is_split_name, split_in_cell, words_in
from clipsieve.settings.inputs import Source

MOST_SPLITS = 32

_SPLIT_FLAG = re.compile(r"(?:is|in) (train|test)(?:ing)?(?: set| image| split)?|(train|test)(?:ing)? set")


def split_column(table: Table, source: Source, role: str) -> SplitColumn | None:
    named = named_columns("split", table, source, role)
    if named or source.split_column:
        return SplitColumn(named[0], _split_flagged(named[0], table)) if named else None
    answers = {plain(name) for field in ("image", "caption", "label") for name in names_for(field, source)}
    suspects = [
        name
        for name, cells in table.sample.items()
        if plain(name) not in answers and (_hints_at_splits(name) or _may_go_on_with_splits(cells))
    ]
    values = table.few_values(suspects, MOST_SPLITS)
    found = [SplitColumn(name) for name in values if _are_splits(values[name] - {""}, name)]
    found += [SplitColumn(name, split) for name in table.sample if (split := _split_flagged(name, table))]
    rows = table.rows([column.name for column in found]) if found[1:] else ()
    if any(len({column.split(row) for column in found}) > 1 for row in rows):
        raise UserError(
            f"`{found[0].name}` and `{found[1].name}` in {table.file.name} both name splits, and differ; "
            f"set {role}.split_column to one of them, or to none"
        )
    return next(iter(found), None)


def _may_go_on_with_splits(cells: Sequence[object]) -> bool:
    """The first cells are blank where only the held-out rows are marked."""
    texts = {cell.strip() for cell in cells if isinstance(cell, str) and len(cell) < 40}
    return any(map(is_split_name, texts)) or all(cell in (None, "") for cell in cells)


def _hints_at_splits(name: str) -> bool:
    return not SPLIT_HINTS.isdisjoint(words_in(name))


def _are_splits(values: set[str], name: str) -> bool:
    """A train is also a vehicle, and `valid` also the opposite of `invalid`, so one such word is not enough."""
    splits = {split_in_cell(value) for value in values if is_split_name(value)}
    if not splits or _hints_at_splits(name) or len(splits) > 1:
        return bool(splits)
    return all(map(is_split_name, values)) and splits not in ({"val"}, {UNKNOWN})


def _split_flagged(name: str, table: Table) -> str | None:
    """Of a column such as `is_test` or `in_training_set`. A bare `test` could be a laboratory's."""
    marks = _SPLIT_FLAG.fullmatch(" ".join(words_in(name)))
    return marks[1] or marks[2] if marks and flag_columns(table, [name])[0].get(name, {None}) != {None} else None
