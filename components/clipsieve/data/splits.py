"""Data that names its splits. A test split is never a target, and is a pool only when asked for."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from clipsieve.errors import UserError
from clipsieve.pipeline.config.source import Source
from clipsieve.progress import log

_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_WORDS |= dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val")
_FILLER = r"(?:set|split|data|images|captions|labels|metadata|pairs|list|\d+(?:-of-\d+)?(?:-[0-9a-f]+)?)"
_NAME = re.compile(rf"(?:{_FILLER}[-_ ])?({'|'.join(_WORDS)})(?:set|\d+)?(?:[-_ ]{_FILLER})*(?:\.\w+)*")


def split_named(name: str) -> str | None:
    """The split behind a name such as `Testing`, `valid_captions.csv` or `train-00000-of-00004.parquet`."""
    match = _NAME.fullmatch(name.lower())
    return _WORDS[match[1]] if match else None


def split_of(names: Iterable[str]) -> str | None:
    """By the folders on a path. `test` wins wherever it stands; else the outermost, as a train is a class too."""
    found = [split for split in map(split_named, names) if split]
    return "test" if "test" in found else next(iter(found), None)


@dataclass
class SplitFilter:
    """Keeps what belongs to the wanted splits or to none, and counts the rest."""

    wanted: tuple[str, ...]
    role: str
    left_out: Counter[str] = field(default_factory=Counter)

    def keeps(self, split: str | None) -> bool:
        if split is None or split in self.wanted:
            return True
        self.left_out[split] += 1
        return False

    def report(self, place: str, unit: str, *, kept: bool) -> None:
        counts = ", ".join(f"{split}: {count:,} {unit}" for split, count in sorted(self.left_out.items()))
        if counts and not kept:
            usable = [it for it in self.left_out if it != "test" or self.role != "target"]
            advice = f"set {self.role}.split={usable[0]} to read that" if usable else "a target is never test data"
            raise UserError(f"{place} holds only other splits than {' and '.join(self.wanted)} ({counts}); {advice}")
        if counts:
            log.warning("%s: other splits of %s are not read (%s); see %s.split", self.role, place, counts, self.role)


def split_filter(source: Source, role: str, present: Iterable[str | None]) -> SplitFilter:
    """`present` is gone through only if the choice depends on it."""
    if source.split:
        return SplitFilter(tuple(source.split.split("+")), role)
    return SplitFilter(("val",) if role == "target" and "val" in present else ("train",), role)
