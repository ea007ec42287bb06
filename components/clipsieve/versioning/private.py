"""What the workdir keeps beside a version, because it may not leave: files' names, captions and reviewers' notes.

WORKDIR/subsets/IDENTITY/pairs.parquet       `uid`, `origin` and `caption` of the subset's pairs, in any order
WORKDIR/subsets/IDENTITY/left_out.parquet    `uid` and `reason` of the others
WORKDIR/subsets/IDENTITY/decisions.parquet   the decisions, whole

It is no artifact, since `gc` must leave it: a later edit of the decisions file would lose the corrected captions.
"""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from clipsieve.errors import UserError
from clipsieve.io.large_tables import Tables, read_tables, write_tables
from clipsieve.io.table_files import write_table
from clipsieve.readers.decisions import Decisions, decisions_table
from clipsieve.store.artifacts import Store, replacing
from clipsieve.versioning.subset_contents import DECISIONS_FILE, with_public_uids

PRIVATE_FORMAT = 1
PAIRS_FILE, LEFT_OUT_FILE = "pairs.parquet", "left_out.parquet"


def private_folder(store: Store, identity: str) -> Path:
    return store.workdir / "subsets" / identity


def write_private(folder: Path, selected: Path, pairs: Tables, decisions: Decisions) -> None:
    """Like the version's record, it tells of the run that first gave this subset."""
    if (folder / PAIRS_FILE).is_file():
        return
    with replacing(folder / LEFT_OUT_FILE) as draft:
        shutil.copyfile(selected / LEFT_OUT_FILE, draft)
    if decisions:
        write_table(decisions_table(decisions), folder / DECISIONS_FILE)
    with replacing(folder / PAIRS_FILE) as draft:
        write_tables(draft, (it.replace_schema_metadata({"clipsieve.format": str(PRIVATE_FORMAT)}) for it in pairs))


def private_tables(folder: Path, name: str, columns: Sequence[str] | None = None) -> Iterator[pa.Table] | None:
    """With uids as the version has them. None if the version was made in another workdir, or has no such file."""
    if not ((folder / PAIRS_FILE).is_file() and (folder / name).is_file()):
        return None
    if int(pq.read_schema(folder / PAIRS_FILE).metadata[b"clipsieve.format"]) > PRIVATE_FORMAT:
        raise UserError(f"{folder} was written by a newer clipsieve; upgrade to use it")
    return map(with_public_uids, read_tables(folder / name, columns))


def read_private(folder: Path, name: str) -> pa.Table | None:
    """The same as one table."""
    return (tables := private_tables(folder, name)) and pa.concat_tables(tables)
