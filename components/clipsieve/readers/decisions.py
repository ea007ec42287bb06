"""The decisions file: a table in which people keep pairs, drop them and correct their captions."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, cast, get_args

import pyarrow as pa
from filelock import FileLock

from clipsieve.errors import UserError
from clipsieve.io.files import absolute, find_file
from clipsieve.io.limits import MAX_CAPTION_CHARACTERS
from clipsieve.io.table_files import require_table_name, unguarded, write_table
from clipsieve.io.tables import as_text, open_table
from clipsieve.progress import log
from clipsieve.store.artifacts import key_of

Action = Literal["keep", "drop", "caption"]
Row = dict[str, str]

UNSET_FILE = "decisions.csv"  # in the workdir, where a review saves if `select.decisions` is unset
TEXTS = ("caption", "reviewer", "note")
REQUIRED = ("uid", "action")
COLUMNS = (*REQUIRED, *TEXTS)


@dataclass(frozen=True)
class Decision:
    """`keep` and `drop` may correct the caption too."""

    action: Action
    caption: str = ""
    reviewer: str = ""
    note: str = ""
    others: Mapping[str, str] = field(default_factory=dict)  # columns that a user has added

    def __post_init__(self) -> None:
        for name in TEXTS:  # as a table would give it back
            text = getattr(self, name).encode(errors="backslashreplace").decode()
            object.__setattr__(self, name, as_text(re.sub(r"\r\n?", "\n", text)))
        if self.action not in get_args(Action):
            raise UserError("the action is unknown; write keep, drop or caption")
        if self.action == "caption" and not self.caption:
            raise UserError("the action is caption, but the caption is empty; give the new one")
        if len(self.caption) > MAX_CAPTION_CHARACTERS:
            raise UserError(f"the caption has over {MAX_CAPTION_CHARACTERS:,} characters; shorten it")


Decisions = dict[str, Decision]  # by uid


def read_decisions(path: str | Path) -> Decisions:
    rows = _read_rows(path)
    if undecided := sum(not row["action"] for row in rows):
        log.info("decisions: %d rows have no action, and change nothing", undecided)
    return _decisions(rows, path)


@contextmanager
def editing_decisions(path: str | Path) -> Iterator[Decisions]:
    """The file's decisions, to be changed in place and then saved. Writers take turns, and a missing file is made."""
    path = Path(path).expanduser().resolve()
    require_table_name(path)
    with FileLock(path.with_name(f".{path.name}.lock"), mode=0o666):  # other reviewers must open it for writing
        is_new = not (path.exists() and path.stat().st_size)
        rows = [] if is_new else _read_rows(path)
        before = _decisions(rows, path)
        yield (decisions := dict(before))
        if decisions != before or is_new:
            write_table(_as_table(_with_rows_kept(decisions, rows)), path)


def decisions_table(decisions: Decisions) -> pa.Table:
    return _as_table([_as_row(uid, decisions[uid]) for uid in sorted(decisions)]).select(COLUMNS)


def decisions_identity(decisions: Decisions) -> str:
    """Of what they do, whoever made them and why."""
    return key_of({uid: (decision.action, decision.caption) for uid, decision in decisions.items()})


def _read_rows(path: str | Path) -> list[Row]:
    """Each has all of COLUMNS, and the user's own."""
    if not (file := find_file(absolute(str(path)))):
        raise UserError(f"there is no file of decisions {path}; check select.decisions")
    if not file.size:  # as a failed export leaves it, which must not pass for "nothing was dropped"
        raise UserError(f"{path} is empty; restore it, or write the line `uid,action` into it for no decisions")
    table = open_table(file, REQUIRED)  # or a workbook's sheet with fewer of COLUMNS would be passed over
    if not table.columns and file.suffix == ".jsonl":
        return []
    for name in REQUIRED:
        table.require(name, name)
    ours = {table.column(name): name for name in COLUMNS}
    read = str if file.suffix in (".parquet", ".jsonl", ".ndjson", ".json") else unguarded
    return [
        dict.fromkeys(COLUMNS, "") | {ours.get(column, column): read(as_text(cell)) for column, cell in row.items()}
        for row in table.rows([column for column in table.columns if column])
    ]


def _decisions(rows: list[Row], path: str | Path) -> Decisions:
    decisions: Decisions = {}
    for number, row in enumerate(rows, 1):
        if not row["action"]:
            continue
        uid, others = row["uid"], {name: cell for name, cell in row.items() if name not in COLUMNS}
        try:
            if not uid:
                raise UserError("the uid is empty; fill it in")
            decision = Decision(
                cast(Action, row["action"].lower()), row["caption"], row["reviewer"], row["note"], others
            )
            decisions[uid] = _joined(decisions[uid], decision) if uid in decisions else decision
        except UserError as error:
            raise UserError(f"in row {number:,} of {path}{f' (uid {uid})' if uid else ''}, {error}") from None
    return decisions


def _joined(first: Decision, second: Decision) -> Decision:
    """Two rows for one uid, as when the files of two reviewers are put together."""
    if {first.action, second.action} == {"keep", "drop"}:
        raise UserError("the pair is both kept and dropped; remove one of its rows")
    if first.caption and second.caption and first.caption != second.caption:
        raise UserError("the pair gets two different captions; remove one of its rows")

    def both(*texts: str) -> str:
        return "; ".join(dict.fromkeys(filter(None, texts)))

    return replace(
        second if first.action == "caption" else first,
        caption=first.caption or second.caption,
        reviewer=both(first.reviewer, second.reviewer),
        note=both(first.note, second.note),
        others={name: both(cell, second.others[name]) for name, cell in first.others.items()},
    )


def _with_rows_kept(decisions: Decisions, earlier: list[Row]) -> list[Row]:
    """The user's own columns stay, and so do rows that have no action yet."""
    own_cells = {row["uid"]: row for row in earlier}
    decided = [own_cells.get(uid, {}) | _as_row(uid, decision) for uid, decision in decisions.items()]
    return decided + [row for row in earlier if not row["action"] and row["uid"] not in decisions]


def _as_row(uid: str, decision: Decision) -> Row:
    return {**decision.others, "uid": uid} | {name: getattr(decision, name) for name in ("action", *TEXTS)}


def _as_table(rows: list[Row]) -> pa.Table:
    names = dict.fromkeys(COLUMNS) | dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: pa.array([row.get(name) or None for row in rows], pa.string()) for name in names})
