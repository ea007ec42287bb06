"""Finds the column that names each row's split, under whatever heading."""

import re
from collections.abc import Sequence

from clipsieve.errors import UserError
from clipsieve.io.tables import Table, plain
from clipsieve.readers.fields import SplitColumn, named_columns, names_for
from clipsieve.readers.flag_columns import flag_columns
from clipsieve.readers.splits import UNKNOWN, hints_at_splits, is_split_name, names_split, split_in_cell, words_in
from clipsieve.settings.inputs import Source

MOST_SPLITS = 32

_FLAGGED = r"(?:train|test|h[oe]ld ?out)(?:ing)?"
_SPLIT_FLAG = re.compile(rf"(?:is|in) {_FLAGGED}(?: set| image| split)?|{_FLAGGED} set|h[oe]ld ?out")


def split_column(table: Table, source: Source, role: str) -> SplitColumn | None:
    named = named_columns("split", table, source, role)
    if named or source.split_column:
        return SplitColumn(named[0], _split_flagged(named[0], table)) if named else None
    answers = {plain(name) for field in ("image", "caption", "label") for name in names_for(field, source)}
    suspects = [
        name
        for name, cells in table.sample.items()
        if plain(name) not in answers and (hints_at_splits(name) or _may_go_on_with_splits(cells))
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


def _are_splits(values: set[str], name: str) -> bool:
    """A train is also a vehicle, and `valid` also the opposite of `invalid`, so one such word is not enough."""
    names = set(filter(is_split_name, values))
    splits = set(map(split_in_cell, names))
    if any(names_split(name, value) for value in names):
        return True
    if len(splits) > 1:
        return "test" in splits or 2 * len(names) > len(values)
    return names == values and splits not in (set(), {"val"}, {UNKNOWN})


def _split_flagged(name: str, table: Table) -> str | None:
    """Of a column such as `is_test` or `in_training_set`. Without a `train` beside it, `test` may be a laboratory's."""
    words = " ".join(words_in(name))
    marks = _SPLIT_FLAG.fullmatch(words) or (words == "test" and table.column("train"))
    if not marks or flag_columns(table, [name])[0].get(name, {None}) == {None}:
        return None
    return "train" if "train" in words else "test"
