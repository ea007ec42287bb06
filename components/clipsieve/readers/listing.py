"""What a format is handed to open a pool or a target, and what it hands back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from clipsieve.io.files import File
from clipsieve.progress import log
from clipsieve.readers.pairs import Shard
from clipsieve.settings.inputs import Source
from clipsieve.store.artifacts import Store


@dataclass
class Listing:
    root: str  # the folder that paths are counted from
    files: list[File]
    source: Source
    role: str  # messages call the settings `ROLE.path` and so on
    store: Store | None  # remembers what only a pass over a whole file tells
    doubts: list[str] = field(default_factory=list)  # why files that might have held pairs do not

    def with_suffix(self, *suffixes: str) -> list[File]:
        return [file for file, suffix in zip(self.files, self._suffixes, strict=True) if suffix in suffixes]

    @cached_property
    def _suffixes(self) -> list[str]:
        return [file.suffix for file in self.files]

    def note_unread(self, files: Sequence[File]) -> None:
        if files:
            more = f" and {len(files) - 1:,} more files" if files[1:] else ""
            log.warning("%s: no pairs are read from %s%s", self.role, files[0].name, more)


@dataclass(frozen=True)
class Found:
    format: str
    shards: Sequence[Shard]
    has_pairs: bool = False  # is that known already?
    image_column: str | None = None  # of a table
    columns: Sequence[str] = ()  # in words: which were used for what, and which were passed over
