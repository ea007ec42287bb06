"""What the page does to the decisions file.

Each edit reads the file afresh under its lock, and changes only its own pairs. So tabs and servers that share the file
lose nothing of each other's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from clipsieve.errors import UserError
from clipsieve.features.fates import TEST_DATA
from clipsieve.io.limits import MAX_CAPTION_CHARACTERS
from clipsieve.readers.decisions import TEXTS, Decision, Decisions, editing_decisions

Record = dict[str, Any]  # a pair's row of the table


class Change(BaseModel, extra="forbid"):
    kind: Literal["keep", "drop", "clear", "caption", "note"]
    text: str = ""  # the caption or the note
    replaces: str | None = None  # the caption that the person saw


@dataclass(frozen=True)
class Outcome:
    edit: int  # its number, for `undo`
    changed: int
    passed_over: str  # a sentence, if any pair was


def is_readable(pair: Record) -> bool:
    return bool(pair["fate"] != "skipped")


def may_keep(pair: Record) -> bool:
    return is_readable(pair) and pair["reason"] not in [fate.name.lower() for fate in TEST_DATA]


def pool_caption(pair: Record) -> str:
    """Before any correction."""
    return str((pair["caption"] or "") if pair["original_caption"] is None else pair["original_caption"])


class Editor:
    COLUMNS = ("uid", "fate", "reason", "caption", "original_caption")  # that it reads of a pair

    def __init__(self, file: Path, reviewer: str) -> None:
        self.file, self._reviewer = file, reviewer
        self._numbers = count()
        self._edits: dict[int, dict[str, tuple[Decision | None, Decision | None]]] = {}  # by uid: before and after

    def make(self, pairs: Sequence[Record], change: Change) -> Outcome:
        if change.kind == "caption" and not change.text.strip():
            raise UserError("A caption cannot be empty. To leave the pair out, drop it.")
        if len(change.text) > MAX_CAPTION_CHARACTERS:
            raise UserError(f"The text is longer than {MAX_CAPTION_CHARACTERS:,} characters.")
        allowed = list(filter(may_keep if change.kind == "keep" else is_readable, pairs))
        steps = {}
        with editing_decisions(self.file) as decisions:
            for pair in allowed:
                before = decisions.get(pair["uid"])
                if (after := self._changed(before, change, pool_caption(pair))) != before:
                    steps[pair["uid"]] = before, after
                    _put(decisions, pair["uid"], after)
        self._edits[number := next(self._numbers)] = steps
        refused = len(pairs) - len(allowed)
        return Outcome(number, len(steps), f"Passed over {refused:,}: test data, or not embedded." if refused else "")

    def undo(self, edit: int) -> Outcome:
        """Pairs that were decided again since then stay as they are."""
        steps = self._edits.get(edit, {})
        with editing_decisions(self.file) as decisions:
            untouched = [uid for uid, (_, after) in steps.items() if essence(decisions.get(uid)) == essence(after)]
            for uid in untouched:
                _put(decisions, uid, steps[uid][0])
        self._edits.pop(edit, None)
        newer = len(steps) - len(untouched)
        return Outcome(edit, len(untouched), f"Passed over {newer:,} with a newer decision." if newer else "")

    def _changed(self, before: Decision | None, change: Change, original: str) -> Decision | None:
        """Keeping or dropping leaves a corrected caption in place, and the other way round."""
        action, caption, note = (before.action, before.caption, before.note) if before else ("caption", "", "")
        text = change.text.strip()
        match change.kind:
            case "clear":
                return None
            case "keep" | "drop":
                action = change.kind
            case "note":
                note = text
            case "caption":
                if change.replaces not in (None, now := caption or original) and text != now:
                    raise UserError(f"Someone has just changed this caption to “{now}”. Save again to replace that.")
                caption = "" if text == original else text
        if action == "caption" and not caption:
            return None
        return Decision(action, caption, self._reviewer, note, before.others if before else {})


def essence(made: Decision | None) -> dict[str, str] | None:
    """Without a user's own columns, which gain empty cells on the way through the file."""
    return {name: getattr(made, name) for name in ("action", *TEXTS)} if made else None


def _put(decisions: Decisions, uid: str, decision: Decision | None) -> None:
    if decision:
        decisions[uid] = decision
    else:
        del decisions[uid]
