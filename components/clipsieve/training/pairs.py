"""Captions and images by row. Only the captions and the images' places are held in memory.

Training reads images in random order, which only plain local tar shards do cheaply: Parquet reads a row group for one
image, and a remote shard a request. From all others, the images needed are first copied into one file.
"""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from filelock import FileLock

from clipsieve.errors import UserError
from clipsieve.features.stored import Features
from clipsieve.io.images import UnreadableImage, decode_image
from clipsieve.progress import progress
from clipsieve.readers.formats.webdataset import TarShard
from clipsieve.readers.pairs import Pair, Shard

COPY_FORMAT = 1
IMAGES_PER_FETCH = 1024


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


def embedded_images(features: Features, copy: Path) -> ImagePairs:
    """Embed noted where each image lies, so the rest of the pool is never read."""
    rows = np.arange(len(features))
    captions, locators = (pa.array(features.column(name, rows), pa.large_string()) for name in ("caption", "locator"))
    in_place = ImagePairs(captions, lambda rows: features.images(rows, locators.take(rows).to_pylist()))
    shards = features.image_shards().values() if features.image_shards else ()
    if all(isinstance(shard, TarShard) and not (shard.file.is_remote or shard.file.compression) for shard in shards):
        return in_place

    def as_stored() -> Iterator[tuple[str, str, bytes]]:
        for rows in np.array_split(features.as_stored(), math.ceil(len(features) / IMAGES_PER_FETCH)):
            uids = features.uids.take(rows).to_pylist()
            yield from zip(uids, in_place.captions(rows), in_place.images(rows), strict=True)

    return _read_copy(copy, _copied(as_stored(), len(features), copy))


def scanned_images(shards: Sequence[Shard], wanted: Features | None, copy: Path) -> ImagePairs:
    """Pairs whose images embed never saw: those with the uids of `wanted`, or all. Only these are decoded."""
    uids = None if wanted is None else set(wanted.uids.to_pylist())
    corrected = {} if wanted is None else wanted.corrections()

    def readable() -> Iterator[tuple[str, str, bytes]]:
        for shard in shards:
            for pair in shard.read():
                if isinstance(pair, Pair) and (uids is None or pair.uid in uids):
                    try:
                        decode_image(pair.image)
                    except UnreadableImage:
                        continue
                    yield pair.uid, corrected.get(pair.uid, pair.caption), pair.image

    index = _copied(readable(), sum(shard.count() for shard in shards) if uids is None else len(uids), copy)
    if wanted is not None:
        places = pc.index_in(wanted.uids, index["uid"].combine_chunks())
        if places.null_count:
            example = wanted.uids.filter(places.is_null())[0]
            raise UserError(
                f"train.{wanted.role}_images has no readable image for {places.null_count:,} of the pairs needed, such "
                f"as uid {example}; add them, or take their rows out of {wanted.role}.path"
            )
        index = index.take(places)
    return _read_copy(copy, index)


def one_after_another(parts: Sequence[ImagePairs]) -> ImagePairs:
    starts = np.cumsum([0, *map(len, parts)])

    def images(rows: np.ndarray) -> list[bytes]:
        part_of = np.searchsorted(starts, rows, side="right") - 1
        files = {part: iter(parts[part].images(rows[part_of == part] - starts[part])) for part in np.unique(part_of)}
        return [next(files[part]) for part in part_of]

    return ImagePairs(pa.concat_arrays([part.all_captions for part in parts]), images)


def _copied(pairs: Iterable[tuple[str, str, bytes]], count: int, copy: Path) -> pa.Table:
    """Write each (uid, caption, image) to `copy`, unless another process or an earlier try did. Returns its index."""
    index = copy.with_suffix(f".v{COPY_FORMAT}.parquet")
    with FileLock(copy.with_suffix(".lock")):
        if not index.is_file():
            uids, captions, places = [], [], [0]
            with copy.open("wb") as stream, progress(f"copy {copy.name}", count, "images") as advance:
                for uid, caption, image in pairs:
                    uids.append(uid)
                    captions.append(caption)
                    places.append(places[-1] + stream.write(image))
                    advance(1)
                stream.flush()
                os.fsync(stream.fileno())
            texts = {"uid": pa.array(uids, pa.large_string()), "caption": pa.array(captions, pa.large_string())}
            table = pa.table(texts | {"start": np.array(places[:-1], np.int64), "size": np.diff(places)})
            pq.write_table(table.sort_by("uid"), draft := index.with_suffix(".draft"))
            draft.replace(index)
    return pq.read_table(index)


def _read_copy(copy: Path, index: pa.Table) -> ImagePairs:
    starts, sizes = index["start"].to_numpy(), index["size"].to_numpy()

    def images(rows: np.ndarray) -> list[bytes]:
        with copy.open("rb") as stream:
            return [os.pread(stream.fileno(), sizes[row], starts[row]) for row in rows]

    return ImagePairs(index["caption"].combine_chunks(), images)
