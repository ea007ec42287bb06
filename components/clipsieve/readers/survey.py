"""What a sample of a pool shows, in seconds and without a model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np

from clipsieve.io.images import UnreadableImage, decode_image
from clipsieve.readers.formats.listed import ListedShard
from clipsieve.readers.formats.stored import StoredShard
from clipsieve.readers.formats.webdataset import TarShard
from clipsieve.readers.groups import group_of
from clipsieve.readers.listing import Found
from clipsieve.readers.pairs import Pair, Shard, Skipped, skip

ITEMS_SAMPLED, SHARDS_SAMPLED = 400, 4
LISTS_SAMPLED = 40  # shards of a table or a folder, which cost nothing to open
PIXELS_SAMPLED = 200_000_000  # a few seconds of decoding
EXAMPLES = 5
TAR_BYTES_PER_SAMPLE = 3072  # beside the image: headers, padding, the caption and a small JSON record


@dataclass
class Problem:
    example: str
    count: int = 0
    of: int = 0  # how many items were looked at for it


@dataclass
class Survey:
    format: str
    shards: int
    items: int
    items_estimated: bool
    sampled: int = 0
    columns: Sequence[str] = ()
    groups: int = 0  # patients or cases in the sample
    problems: dict[str, Problem] = field(default_factory=dict)
    examples: list[dict[str, object]] = field(default_factory=list)
    caption_words: dict[str, int] = field(default_factory=dict)
    image_pixels: dict[str, str] = field(default_factory=dict)
    caption_bytes: float = 0  # the mean
    stored_bytes: int | None = None  # of a pair's stored embeddings


def survey(found: Found) -> tuple[Survey, list[Pair]]:
    """Also returns the readable pairs of the sample."""
    filled = [shard for shard in found.shards if isinstance(shard, TarShard) or shard.count()]
    is_cheap = isinstance(filled[0], ListedShard) and not filled[0].is_in_stream
    chosen = _evenly(filled, LISTS_SAMPLED if is_cheap else SHARDS_SAMPLED)
    seen = [sample for shard in chosen for sample in _sample(shard, share=1 / len(chosen))]
    readable = [(item, size) for item, size in seen if isinstance(item, Pair)]
    pairs = [pair for pair, _ in readable]
    result = Survey(found.format, len(found.shards), *_count(found.shards, chosen, pairs), len(seen), found.columns)

    ids = {group_of(pair.group, pair.name, pair.image, chosen[0].source) for pair in pairs}
    result.groups = len(ids - {""})

    skipped = [item for item, _ in seen if isinstance(item, Skipped)]
    contents: dict[str, set[tuple[str, bytes]]] = {}
    for pair in pairs:
        contents.setdefault(pair.uid, set()).add((pair.caption, pair.image))
    skipped += [Skipped(uid, "one uid for different pairs") for uid, distinct in contents.items() if len(distinct) > 1]
    result.problems = _tally(skipped, len(seen))
    listed = (record for shard in found.shards if isinstance(shard, ListedShard) for record in shard.listed())
    known = (skip(record.uid or record.name, record.problem) for record in listed if record.problem)
    result.problems |= _tally(known, result.items)  # these need no file read, so all are counted

    for pair, size in _evenly(readable, EXAMPLES):
        result.examples.append({"uid": pair.uid, "name": pair.name, "image": _shape(size), "caption": pair.caption})
    if pairs:
        result.caption_words = _spread(sorted(len(pair.caption.split()) for pair in pairs))
        result.caption_bytes = float(np.mean([len(pair.caption.encode()) for pair in pairs]))
    if sizes := sorted((size for _, size in readable if size), key=prod):
        result.image_pixels = _spread([_shape(size) for size in sizes])
    if isinstance(chosen[0], StoredShard):
        result.stored_bytes = sum(it.arrays.size for it in chosen[0].files) // sum(it.rows for it in chosen[0].files)
    return result, pairs


def _sample(shard: Shard, share: float) -> Iterator[tuple[Pair | Skipped, tuple[int, int] | None]]:
    """Items, with the size of each image that decodes."""
    items: Iterable[Pair | Skipped] = shard.sample(int(share * ITEMS_SAMPLED))
    if isinstance(shard, TarShard) and not _is_at_hand(shard):
        items = list(shard.peek())
        if items and isinstance(items[-1], Skipped):  # the peek may have ended within a sample
            items.pop()
    pixels = 0
    for item in items:
        try:
            size = decode_image(item.image).size if isinstance(item, Pair) and item.image else None
        except UnreadableImage as error:
            item, size = Skipped(getattr(item, "name", "") or item.uid, str(error)), None
        yield item, size
        pixels += prod(size) if size else 0
        if pixels > share * PIXELS_SAMPLED:
            return


def _evenly(items: list, count: int) -> list:
    """With the first and the last."""
    return [items[place] for place in np.linspace(0, len(items) - 1, min(count, len(items)), dtype=int)]


def _is_at_hand(shard: TarShard) -> bool:
    return not (shard.file.is_remote or shard.file.compression)


def _count(shards: Sequence[Shard], chosen: Sequence[Shard], pairs: Sequence[Pair]) -> tuple[int, bool]:
    """The number of items, and whether it is an estimate. Only a walk through a tar file counts its samples."""
    tars = [shard for shard in shards if isinstance(shard, TarShard)]
    size = sum(tar.file.size for tar in tars)
    if not tars or (size < 2**28 and not any(tar.file.is_remote for tar in tars)):
        return sum(shard.count() for shard in shards), False
    if walked := [shard for shard in chosen if isinstance(shard, TarShard) and _is_at_hand(shard)]:
        count = sum(tar.count() for tar in walked) * size // sum(tar.file.size for tar in walked)
        return count, len(walked) < len(tars)
    return round(size / (np.mean([len(pair.image) for pair in pairs] or [0]) + TAR_BYTES_PER_SAMPLE)), True


def _tally(skipped: Iterable[Skipped], of: int) -> dict[str, Problem]:
    problems: dict[str, Problem] = {}
    for item in skipped:
        problems.setdefault(item.reason, Problem(item.uid, of=of)).count += 1
    return {reason: problems[reason] for reason in sorted(problems, key=lambda reason: -problems[reason].count)}


def _spread(ordered: list) -> dict:
    return {"least": ordered[0], "median": ordered[len(ordered) // 2], "most": ordered[-1]}


def _shape(size: tuple[int, int] | None) -> str:
    return f"{size[0]}×{size[1]}" if size else ""
