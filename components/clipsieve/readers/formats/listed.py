"""Shards and splits that are a list of records, for tables and folders.

A shard ends where the hash of a name says so, not after a fixed count. A new or removed record then changes its own
shard alone, and all others keep their stored features.
"""

import hashlib
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from operator import attrgetter

from clipsieve.io.archives import Member, members_identity, read_members, stream_members
from clipsieve.io.files import Digest, File, local_copy
from clipsieve.readers.formats.parts import inline_image, read_parts
from clipsieve.readers.pairs import Pair, Shard, Skipped, as_pair
from clipsieve.readers.records import Record, class_numbers, groups_key
from clipsieve.settings.inputs import Source
from clipsieve.store.artifacts import key_of

FEWEST_RECORDS, ONE_END_IN, MOST_RECORDS = 128, 512, 4096


@dataclass(frozen=True)
class ListedShard(Shard):
    """A locator is a place in the list."""

    place: str
    number: int
    source: Source
    size: int
    packed: bytes = field(repr=False)  # the records, in a small part of the memory that they would take
    groups_key: str = ""
    # Of a table, whose other columns are read only for the table of pairs: which are used, and each record's row.
    table: File | None = None
    table_columns: tuple[str | None, ...] = ()
    table_rows: tuple[int, ...] = field(default=(), repr=False)

    @property
    def name(self) -> str:
        return f"{self.place} (part {self.number})"

    @property
    def is_in_stream(self) -> bool:
        return any(member.is_in_stream for member in self.listed()[0].parts.values())

    def identity(self, digest: Digest) -> str:
        """Stored features are found by these values, so their order and spelling must stay as they are."""
        records, values = self.listed(), []
        for record in records:
            kinds = ["record" if kind == "json" else kind for kind in record.parts]
            caption = record.captions[0] if record.captions else ""
            label = None if record.labels is None else "|".join(record.labels)
            values.append((record.name, kinds, record.uid, caption, label, record.base64, record.problem))
        files = members_identity([member for record in records for member in record.parts.values()], digest)
        return f"{hashlib.sha256(ascii(values).encode()).hexdigest()} {files}{self.source.reading()}"

    def grouping(self) -> str:
        return self.source.grouping() + self.groups_key

    def count(self) -> int:
        return self.size

    def records(self) -> Iterator[Record]:
        return self._filled(self.listed())

    def sample(self, count: int) -> Iterator[Pair | Skipped]:
        return (as_pair(record, self.source) for record in self._filled(self.listed(), math.ceil(self.size / count)))

    def _filled(self, records: list[Record], step: int = 1) -> Iterator[Record]:
        streams = {member.file for record in records for member in record.parts.values() if member.is_in_stream}
        with ExitStack() as stack:
            copies = {file: stack.enter_context(local_copy(file)) for file in streams}
            for place, record in enumerate(records):
                record.locator = str(place)
                record.origin = record.parts["image"].name if "image" in record.parts else self.place
                for kind, member in record.parts.items():
                    if member.file in copies:
                        record.parts[kind] = member._replace(file=copies[member.file])
            yield from read_parts(records[::step], self.source)

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        records = self.listed()
        wanted = [records[int(locator)] for locator in locators]
        files = iter(read_members([record.parts["image"] for record in wanted if not record.base64]))
        return (inline_image(record) if record.base64 else next(files) for record in wanted)

    def listed(self) -> list[Record]:
        """With their parts still unread."""
        records = []
        for *values, problem, base64, places in json.loads(zlib.decompress(self.packed)):
            record = Record(*values)
            record.problem, record.base64 = problem, base64
            for kind, (file, *place) in places.items():
                record.parts[kind] = Member(File(*file), *place)
            records.append(record)
        return records


def cut_into_shards(
    records: Iterable[Record], place: str, source: Source, table: File | None = None, used: tuple[str | None, ...] = ()
) -> list[Shard]:
    """The records of a `table` come with their rows, from 0, as locators."""
    shards: list[Shard] = []
    values_of = attrgetter("name", "captions", "labels", "uid", "split", "group", "problem", "base64", "parts")

    def close(run: list[Record]) -> None:
        packed = zlib.compress(json.dumps(list(map(values_of, run))).encode(), 1)
        rows = tuple(int(record.locator) for record in run) if table else ()
        shards.append(ListedShard(place, len(shards) + 1, source, len(run), packed, groups_key(run), table, used, rows))
        run.clear()

    runs: dict[File | None, list[Record]] = defaultdict(list)
    for record in records:
        # A compressed tar can only be read from its start, so all its images make one shard.
        image = record.parts.get("image")
        stream = image.file if image and image.is_in_stream else None
        run = runs[stream]
        run.append(record)
        if stream is None and len(run) >= FEWEST_RECORDS:
            mark = int.from_bytes(hashlib.sha256(ascii(record.name).encode()).digest()[:4])
            if len(run) == MOST_RECORDS or mark % ONE_END_IN == 0:
                close(run)
    for run in filter(None, runs.values()):
        close(run)
    return shards


@dataclass(frozen=True)
class ListedSplit:
    """A locator is a place in the list."""

    listed: Sequence[Record]

    def identity(self, digest: Digest) -> str:
        answers = [(class_numbers(record), record.captions) for record in self.listed]
        return key_of(members_identity([record.parts["image"] for record in self.listed], digest), answers)

    def records(self) -> Iterator[Record]:
        return (replace(record, locator=str(place)) for place, record in enumerate(self.listed))

    def images(self, locators: Sequence[str]) -> Iterator[bytes]:
        return stream_members([self.listed[int(locator)].parts["image"] for locator in locators])
