"""Finds the columns that each stand for one label, and say 1, 0, −1 or nothing."""

import re
from collections.abc import Sequence
from itertools import chain

from clipsieve.errors import UserError
from clipsieve.io.tables import Table, as_text
from clipsieve.readers.fields import Columns
from clipsieve.readers.labels import BLANKS, flag_in

MOST_FLAG_SPELLINGS, MOST_STRAYS = 12, 2
NUMBER = re.compile(r"-?[\d.,]+")


def flag_columns(table: Table, names: Sequence[str]) -> tuple[dict[str, set[int | None]], list[str]]:
    """Those of `names` that hold only flags and blanks, with their flags, and those that a stray word spoils.

    One with other numbers is neither: it holds a count or a grade.
    """

    def is_flag(cell: object) -> bool:
        return flag_in(cell) is not None or as_text(cell).lower() in BLANKS

    cells_of = {name: table.sample[name] for name in names if name in table.sample}
    suspects = [name for name, cells in cells_of.items() if 2 * sum(map(is_flag, cells)) > len(cells)]
    flags, spoilt = {}, []
    for name, cells in table.few_values(suspects, MOST_FLAG_SPELLINGS).items():
        odd = [cell for cell in cells if not is_flag(cell)]
        if not odd:
            flags[name] = set(map(flag_in, cells))
        elif len(odd) <= min(MOST_STRAYS, len(cells) / 2) and _are_words(odd) and set(map(flag_in, cells)) != {None}:
            spoilt.append(name)
    return flags, spoilt


def _are_words(cells: Sequence[str]) -> bool:
    return not any(map(NUMBER.fullmatch, cells))


def not_only_flags(table: Table, name: str, advice: str) -> UserError:
    return UserError(f"`{name}` in {table.file.name} holds more than 1, 0, -1 and blanks; {advice}")


def as_flags(flags: dict[str, set[int | None]]) -> Columns:
    """A table of only 1 and −1, as CelebA's, writes −1 for "absent"."""
    values = set(chain(*flags.values()))
    return Columns(flags=tuple(flags), has_uncertain=-1 in values and not values <= {1, -1})
