"""Shards cut from a list of entries, for tables and folders.

A shard ends where the hash of a name says so, not after a fixed count. A new or removed entry then changes its own
shard alone, and all others keep their stored features.
"""

import hashlib
import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from clipsieve.io.archives import Member, members_identity, read_members
from clipsieve.io.files import Digest, File, local_copy
from clipsieve.io.images import without_header
from clipsieve.readers.entries import Entry, inline_image, read_entries
from clipsieve.readers.pairs import Pair, Shard, Skipped, skip
from clipsieve.settings.source import Source

FEWEST_ENTRIES, ONE_END_IN, MOST_ENTRIES = 128, 512, 4096


@dataclass(frozen=True)
class ListedShard:
    name: str
    source: Source
    size: int
    packed: bytes = field(repr=False)  # the entries, in a small part of the memory that they would take
    embedded = False

    def identity(self, digest: Digest) -> str:
        entries = self._entries()
        values = ascii([(entry.name, list(entry.parts), *entry[2:]) for entry in entries])
        files = members_identity([member for entry in entries for member in entry.parts.values()], digest)
        return f"{hashlib.sha256(values.encode()).hexdigest()} {files}{self.source.reading()}"

    def count(self) -> int:
        return self.size

    def known_problems(self) -> list[Skipped]:
        """The skips that are known without reading any file."""
        return [skip(it.uid or it.name, it.problem) for it in self._entries() if it.problem]

    def read(self) -> Iterator[Pair | Skipped]:
        entries = self._entries()
        with ExitStack() as stack:
            streams = {it.file for entry in entries for it in entry.parts.values() if it.inner and it.file.compression}
            copies = {file: stack.enter_context(local_copy(file)) for file in streams}
            for entry in entries:
                entry.parts.update(
                    {kind: it._replace(file=copies.get(it.file, it.file)) for kind, it in entry.parts.items()}
                )
            yield from read_entries(entries, [str(place) for place in range(len(entries))], self.source)

    def fetch(self, locators: Sequence[str]) -> list[bytes]:
        entries = self._entries()
        wanted = [entries[int(locator)] for locator in locators]
        files = iter(read_members([entry.parts["image"] for entry in wanted if not entry.base64]))
        return [without_header(inline_image(entry) if entry.base64 else next(files)) for entry in wanted]

    def _entries(self) -> list[Entry]:
        return [
            Entry(name, {kind: Member(File(*file), *place) for kind, (file, *place) in parts.items()}, *values)
            for name, parts, *values in json.loads(zlib.decompress(self.packed))
        ]


def cut_into_shards(entries: Iterable[Entry], place: str, source: Source) -> list[Shard]:
    shards: list[Shard] = []

    def close(run: list[Entry]) -> None:
        packed = zlib.compress(json.dumps(run).encode(), 1)
        shards.append(ListedShard(f"{place} (part {len(shards) + 1})", source, len(run), packed))
        run.clear()

    runs: dict[File | None, list[Entry]] = defaultdict(list)
    for entry in entries:
        # A compressed tar can only be read from its start, so all its images make one shard.
        image = entry.parts.get("image")
        stream = image.file if image and image.inner and image.file.compression else None
        (run := runs[stream]).append(entry)
        if stream is None and len(run) >= FEWEST_ENTRIES and (len(run) == MOST_ENTRIES or _ends_shard(entry)):
            close(run)
    for run in filter(None, runs.values()):
        close(run)
    return shards


def _ends_shard(entry: Entry) -> bool:
    mark = hashlib.sha256(ascii(entry.name).encode()).digest()
    return int.from_bytes(mark[:4]) % ONE_END_IN == 0
