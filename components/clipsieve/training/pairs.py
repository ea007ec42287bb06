"""Captions and images by row. Only captions and the images' places are held; images are fetched as they are needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clipsieve.data.features import Features
from clipsieve.data.images import UnreadableImage, decode_image
from clipsieve.data.pairs import Pair, Shard
from clipsieve.errors import UserError
from clipsieve.progress import progress

SCANNED = pa.schema({"uid": pa.string(), "caption": pa.large_string(), "locator": pa.string(), "shard": pa.int32()})


@dataclass(frozen=True)
class ImagePairs:
    all_captions: pa.Array
    images: Callable[[np.ndarray], list[bytes]]

    def __len__(self) -> int:
        return len(self.all_captions)

    def captions(self, rows: np.ndarray) -> list[str]:
        return list(self.all_captions.take(rows).to_pylist())

    def caption_ids(self) -> np.ndarray:
        return np.asarray(self.all_captions.dictionary_encode().indices)


def embedded_images(features: Features) -> ImagePairs:
    """Embed noted where each image lies, so the rest of the pool is never read."""
    rows = np.arange(len(features))
    captions, locators = (pa.array(features.column(name, rows), pa.large_string()) for name in ("caption", "locator"))
    return ImagePairs(captions, lambda rows: features.images(rows, locators.take(rows).to_pylist()))


def scanned_images(shards: Sequence[Shard], wanted: Features | None) -> ImagePairs:
    """Pairs whose images embed never saw: those with the uids of `wanted`, or all. Only these are decoded."""
    uids = None if wanted is None else set(wanted.uids.to_pylist())
    tables = []
    with progress("find images", len(shards), "shards") as advance:
        for number, shard in enumerate(shards):
            pairs = (it for it in shard.read() if isinstance(it, Pair) and (uids is None or it.uid in uids))
            found = [vars(pair) | {"image": None, "shard": number} for pair in pairs if _is_readable(pair.image)]
            tables.append(pa.Table.from_pylist(found, SCANNED))
            advance(1)
    table = pa.concat_tables(tables).sort_by("uid").combine_chunks()
    if wanted is not None:
        places = pc.index_in(wanted.uids.cast(pa.string()), table["uid"].combine_chunks())
        if places.null_count:
            example = wanted.uids.filter(places.is_null())[0]
            raise UserError(
                f"train.{wanted.role}_images has no readable image for {places.null_count:,} of the pairs needed, such "
                f"as uid {example}; add them, or take their rows out of {wanted.role}.path"
            )
        table = table.take(places)
    locators, fetchers = table["locator"], [shard.fetch for shard in shards]
    shard_of = table["shard"].to_numpy()

    def images(rows: np.ndarray) -> list[bytes]:
        return _gathered(shard_of[rows], lambda shard, at: fetchers[shard](locators.take(rows[at]).to_pylist()))

    return ImagePairs(table["caption"].combine_chunks(), images)


def one_after_another(parts: Sequence[ImagePairs]) -> ImagePairs:
    starts = np.cumsum([0, *map(len, parts)])

    def images(rows: np.ndarray) -> list[bytes]:
        part_of = np.searchsorted(starts, rows, side="right") - 1
        return _gathered(part_of, lambda part, at: parts[part].images(rows[at] - starts[part]))

    return ImagePairs(pa.concat_arrays([part.all_captions for part in parts]), images)


def _gathered(owners: np.ndarray, fetch: Callable[[int, np.ndarray], list[bytes]]) -> list[bytes]:
    """Ask each owner once, for the positions that it owns."""
    images: dict[int, bytes] = {}
    for owner in np.unique(owners):
        positions = np.flatnonzero(owners == owner)
        images.update(zip(positions.tolist(), fetch(owner, positions), strict=True))
    return [images[position] for position in range(len(owners))]


def _is_readable(image: bytes) -> bool:
    try:
        decode_image(image)
    except UnreadableImage:
        return False
    return True
