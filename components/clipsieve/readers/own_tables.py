"""Tables that clipsieve wrote about a pool. People keep them in its folder, where they could pass for more pairs."""

from clipsieve.errors import UserError
from clipsieve.io.files import File
from clipsieve.io.tables import TABLES, open_table, plain

# A word of the file's name, which spares opening every table of a pool, and the columns that prove it.
KINDS = {"decision": {"uid", "action"}, "pairs": {"uid", "origin", "fate", "reason"}}


def is_own_table(file: File) -> bool:
    name = file.address.rpartition("/")[2].lower()
    return file.suffix in (*TABLES, ".xlsx") and any(word in name and _has(file, it) for word, it in KINDS.items())


def _has(file: File, columns: set[str]) -> bool:
    try:
        return columns <= set(map(plain, open_table(file, columns).columns))
    except UserError:  # the pool's reader says what is wrong with it
        return False
