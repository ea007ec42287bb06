"""Writes pairs as WebDataset shards. The same pairs in the same order give the same bytes."""

import io
import json
import tarfile
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, count, islice
from pathlib import Path

from clipsieve.io.images import extension_of
from clipsieve.io.metadata import without_metadata
from clipsieve.readers.pairs import Pair


def write_shards(
    folder: Path,
    pairs: Iterable[Pair],
    fields: Callable[[Pair], Mapping[str, object]] = lambda pair: {},
    per_shard: int = 10_000,
) -> int:
    """Returns the number of pairs. Keys are running numbers, since other readers cut a key at its first dot; each
    sample's JSON has its `uid`, its `original_id` and its `fields`."""
    folder.mkdir(parents=True, exist_ok=True)
    remaining, written = iter(pairs), 0
    for shard, first in zip(count(), remaining):
        with tarfile.open(folder / f"{shard:05}.tar", "w") as archive:
            for pair in chain([first], islice(remaining, per_shard - 1)):
                image = without_metadata(pair.image)
                record = json.dumps({**fields(pair), "uid": pair.uid, "original_id": pair.name})
                members = {extension_of(image): image, "txt": pair.caption.encode(), "json": record.encode()}
                for extension, content in members.items():
                    header = tarfile.TarInfo(f"{written:09}.{extension}")
                    header.size = len(content)
                    archive.addfile(header, io.BytesIO(content))
                written += 1
    return written
