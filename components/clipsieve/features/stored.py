"""The feature store: what enters the projection heads, for every pair.

Each shard's features are one artifact: `pairs.parquet`, `image.npy`, `text.npy` and, for images, `thumbnail.npy`.
The embed stage indexes them in uid order. A pair's *row* is its place in that order, so nothing computed from rows
depends on how the pool was ordered or sharded.
"""

import copy
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from clipsieve.errors import UserError
from clipsieve.features.groups import NO_GROUP, groups_file
from clipsieve.features.index import SKIPPED_SCHEMA
from clipsieve.features.screened import LET_THROUGH_FILE, Screening, screened_key
from clipsieve.features.uids import ABSENT, TEXT, UidFile
from clipsieve.io.large_tables import read_tables, row_slices
from clipsieve.io.rows import read_rows, row_file
from clipsieve.methods.blockwise import join_blocks, row_type
from clipsieve.methods.heads import Heads
from clipsieve.readers.pairs import Pair, Shard, Skipped, hash64
from clipsieve.settings.inputs import Role
from clipsieve.store.artifacts import Store
from clipsieve.store.crew import Arrays, Crew, pieces_for

# Opening a shard costs as much as reading a few rows from it, so rows are gathered this many at a time.
ROWS_PER_GATHER = 16384
ROWS_PER_BLOCK = 2048

SHARDS_FILE, HEADS_FILE = "shards.json", "heads.safetensors"

ImageShards = Callable[[], Mapping[str, Shard]]  # by the key of their features


class Features:
    """The stored features of a pool or a target. Only a few numbers per pair are held in memory."""

    def __init__(self, store: Store, embed_key: str, role: Role, seed: int, images: ImageShards | None) -> None:
        """`seed` gives the run's random order. `images` is None for stored embeddings."""
        self.role, self.seed, self.image_shards, self._store = role, seed, images, store
        self._embed = store.path("embed", embed_key)
        shards = json.loads((self._embed / SHARDS_FILE).read_bytes())
        self._keys: list[str] = shards[role]
        self.screening = Screening(**shards["screen"]) if role == "pool" and "screen" in shards else None
        keys = [self._stored_key(key) for key in self._keys]
        index = self._embed / f"{role}.parquet"
        self._uid_file = UidFile(index)
        # These are of the whole, and shared by all its parts.
        self._hashes, self._shards, self._places = (_read_column(index, name) for name in ("hash", "shard", "place"))
        self._row_file = cache(lambda shard, name: row_file(store.path("features", keys[shard]), name))
        self._rows: np.ndarray | None = None  # after `only`: these rows in the whole
        self._captions: dict[int, str] = {}  # corrected ones, by rising address
        self._caption_features: Callable[[], np.ndarray] = lambda: np.empty(0)

    def __len__(self) -> int:
        return len(self._hashes if self._rows is None else self._rows)

    @property
    def hashes(self) -> np.ndarray:
        """Of the uids."""
        return self._hashes if self._rows is None else self._hashes[self._rows]

    @cached_property
    def uids(self) -> pa.ChunkedArray:
        """All of them, which take more memory than all the rest. A stage asks for only some at a time."""
        return pa.chunked_array(self.all_uids(), TEXT)

    def all_uids(self) -> Iterator[pa.Array]:
        """In order, some at a time."""
        return (self.uids_of(np.arange(*part.indices(len(self)))) for part in row_slices(len(self)))

    def uids_of(self, rows: np.ndarray) -> pa.Array:
        return self._uid_file.take(self._in_whole(rows))

    def uids_in_turn(self, row_lists: Iterable[np.ndarray]) -> Iterator[pa.Array]:
        """`uids_of` for each in turn, but faster."""
        return self._uid_file.take_each(map(self._in_whole, row_lists))

    @cached_property
    def groups(self) -> np.ndarray:
        """The number of each pair's patient or case, or NO_GROUP. The pool and the target are numbered together."""
        if not (file := groups_file(self._embed, self.role)).is_file():
            return np.broadcast_to(np.int32(NO_GROUP), len(self))
        return np.array(np.load(file, "r")[slice(None) if self._rows is None else self._rows])

    @cached_property
    def heads(self) -> Heads:
        """The heads that the features enter. Loads no model."""
        return read_heads(self._embed)

    def census(self) -> "Features":
        """Every readable pair of a whole pool, with the screened ones. Ask it for no features or thumbnails."""
        return Features(self._store, self.screening.census, self.role, self.seed, None) if self.screening else self

    def let_through(self) -> np.ndarray:
        """The rows that a screen passed only because they are decided on, or of the earlier subset."""
        if not self.screening:
            return np.empty(0, int)
        return np.flatnonzero(np.isin(self.hashes, np.load(self._embed / LET_THROUGH_FILE)))

    def unscreened_mean(self) -> Tensor | None:
        """Of a screened pool: the mean unit image and text, side by side, that it would have had without the screen."""
        if not self.screening:
            return None
        return torch.cat(sample_embeddings(self._viewing(None), self.screening.sample), 1).mean(0)

    def only(self, rows: np.ndarray) -> "Features":
        """These pairs alone, with rows counted afresh in uid order."""
        return self._viewing(np.sort(self._in_whole(rows).astype(row_type(len(self._hashes)))))

    def _viewing(self, rows_in_whole: np.ndarray | None) -> "Features":
        part = copy.copy(self)
        part._rows = rows_in_whole
        for name in ("uids", "groups"):  # the copy must not keep those of the whole
            vars(part).pop(name, None)
        return part

    def corrected(self, captions: Mapping[int, str], embed: Callable[[list[str]], np.ndarray]) -> "Features":
        """With other captions in these rows. `embed` is called once, and only if their features are read."""
        changed, addresses = copy.copy(self), self._addresses(np.array(list(captions), int)).tolist()
        changed._captions = dict(sorted(zip(addresses, captions.values(), strict=True)))
        changed._caption_features = cache(lambda: embed(list(changed._captions.values())))
        return changed

    def corrections(self) -> dict[str, str]:
        """The corrected captions, by uid."""
        rows = np.arange(len(self) if self._captions else 0)
        rows = np.concatenate([rows[part][self._corrected_among(rows[part])[0]] for part in row_slices(len(rows))])
        return dict(zip(self.uids_of(rows).to_pylist(), self.column("caption", rows), strict=True))

    def find(self, uids: Sequence[str] | pa.Array | pa.ChunkedArray) -> np.ndarray:
        """The row of each uid, or ABSENT."""
        rows = self._uid_file.find(uids if isinstance(uids, pa.Array | pa.ChunkedArray) else pa.array(uids, TEXT))
        if self._rows is None:
            return rows
        places = self._rows.searchsorted(rows)
        return np.where(np.append(self._rows, ABSENT - 1)[places] == rows, places, ABSENT)

    def rows_of(self, uids: Sequence[str] | pa.Array | pa.ChunkedArray) -> np.ndarray:
        if absent := np.count_nonzero((rows := self.find(uids)) == ABSENT):
            raise KeyError(f"{absent} uids are not in the {self.role}")
        return rows

    def shuffled(self, seed: int, count: int | None = None) -> np.ndarray:
        """Every row, or the first `count`, in the order of a seeded hash of the uid."""
        mixed = self.hashes ^ np.uint64(hash64(str(seed).encode()))
        for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64's finaliser
            mixed ^= mixed >> np.uint64(shift)
            mixed *= np.uint64(multiplier)
        if count is None or count >= len(mixed):
            return np.argsort(mixed, kind="stable")
        first = np.flatnonzero(mixed <= np.partition(mixed, count)[count])
        return first[np.argsort(mixed[first], kind="stable")[:count]]

    def as_stored(self, rows: np.ndarray | None = None) -> np.ndarray:
        """These rows, or all, in the order in which they lie on disk. No result may depend on that order."""
        return np.argsort(self._addresses(slice(None))) if rows is None else rows[np.argsort(self._addresses(rows))]

    def batch_rows(self, batch_size: int, seed: int) -> list[np.ndarray]:
        """Random contrastive batches of nearly equal size, so that no pair faces only a few negatives."""
        return np.array_split(self.shuffled(seed), math.ceil(len(self) / batch_size))

    def take(self, rows: np.ndarray | None = None) -> tuple[Tensor, Tensor]:
        """Image and text features in fp32 on the CPU, in the order asked for. Without `rows`, all of them."""
        image, text = self.compact(np.arange(len(self)) if rows is None else rows)
        return image.float(), text.float()

    def compact(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """The same in the precision that they are stored in."""
        image, text = map(torch.from_numpy, self._gather(rows, "image", "text"))
        return image, text

    def stream(self, batches: Sequence[np.ndarray]) -> Iterator[tuple[Tensor, Tensor]]:
        """`take` for each batch in turn, but faster."""
        step = max(1, ROWS_PER_GATHER // len(batches[0])) if len(batches) else 1
        for start in range(0, len(batches), step):
            group = batches[start : start + step]
            rows, sizes = np.concatenate(group), [len(batch) for batch in group]
            images, texts = (side.split(sizes) for side in self.compact(rows))
            yield from ((image.float(), text.float()) for image, text in zip(images, texts, strict=True))

    @property
    def has_images(self) -> bool:
        return self.image_shards is not None

    def thumbnails(self, rows: np.ndarray) -> np.ndarray:
        """16 × 16 grey versions of what the model saw."""
        return self._gather(rows, "thumbnail")[0]

    def column(self, name: str, rows: np.ndarray) -> list:
        """Values from the shards' `pairs.parquet`, such as `caption`."""
        values = np.empty(len(rows), dtype=object)
        for key, positions, places in self.by_shard(rows):
            values[positions] = self.shard_table(key, [name])[name].take(places).to_pylist()
        if name == "caption" and self._captions:
            positions, numbers = self._corrected_among(rows)
            values[positions] = np.array(list(self._captions.values()), object)[numbers]
        return list(values)

    def shard_table(self, key: str, columns: Sequence[str]) -> pa.Table:
        """Those of these columns that a shard's `pairs.parquet` has, as they are stored."""
        return pq.ParquetFile(self._folder(key) / "pairs.parquet").read(columns, use_threads=False)

    def shard_folders(self) -> dict[str, Path]:
        """By key, in the order that the index counts them."""
        return {key: self._folder(key) for key in self._keys}

    def places_in_all_shards(self, sizes: Sequence[int]) -> np.ndarray:
        """Where each row lies if the shards, which have these sizes, are laid end to end."""
        rows = self._in_whole(slice(None))
        return np.cumsum([0, *sizes])[self._shards[rows]] + self._places[rows]

    def images(self, rows: np.ndarray, locators: Sequence[str] | None = None) -> list[bytes]:
        """The image files of these pairs. A caller that asks often reads `column("locator", ...)` once."""
        locators = self.column("locator", rows) if locators is None else locators
        if self.image_shards is None:
            raise UserError(f"the {self.role} holds embeddings, not images; use a {self.role} of images for this")
        shards = self.image_shards()
        images: dict[int, bytes] = {}
        for key, positions, _ in self.by_shard(rows):
            files = shards[key].fetch([locators[position] for position in positions])
            images.update(zip(positions, files, strict=True))
        return [images[position] for position in range(len(rows))]

    def _gather(self, rows: np.ndarray, *names: str) -> list[np.ndarray]:
        first = int(self._shards[self._in_whole(np.zeros(1, int))[0]])
        arrays = [np.empty(len(rows), self._row_file(first, name).row) for name in names]
        if len(rows):
            order, shards, counts, places = self._on_disk(rows)
            for name, array in zip(names, arrays, strict=True):
                array[order] = read_rows([self._row_file(shard, name) for shard in shards], counts, places)
        if "text" in names and self._captions:
            positions, numbers = self._corrected_among(rows)
            if len(positions):
                arrays[names.index("text")][positions] = self._caption_features()[numbers]
        return arrays

    def _corrected_among(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The positions in `rows` that have a corrected caption, and which one each has."""
        addresses, corrected = self._addresses(rows), np.fromiter(self._captions, np.int64)
        positions = np.flatnonzero(np.isin(addresses, corrected))
        return positions, corrected.searchsorted(addresses[positions])

    def by_shard(self, rows: np.ndarray) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """For each shard: its key, the positions in `rows` that it holds, and their places in it."""
        if not len(rows):
            return
        order, shards, counts, places = self._on_disk(rows)
        ends = counts.cumsum()[:-1]
        yield from zip(map(self._keys.__getitem__, shards), np.split(order, ends), np.split(places, ends), strict=True)

    def _on_disk(self, rows: np.ndarray) -> tuple[np.ndarray, list[int], np.ndarray, np.ndarray]:
        """The order of `rows` on disk, the shards that hold any, how many each holds, and the places in it."""
        order = np.argsort(self._addresses(rows))
        rows = self._in_whole(rows[order])
        counts = np.bincount(self._shards[rows])
        return order, np.flatnonzero(counts).tolist(), counts[counts > 0], self._places[rows]

    def _addresses(self, rows: np.ndarray | slice) -> np.ndarray:
        """The shard and the place in one number, which `only` leaves as it is."""
        rows = self._in_whole(rows)
        addresses = self._shards[rows].astype(np.int64)
        addresses <<= 32
        addresses |= self._places[rows]
        return addresses

    def _in_whole(self, rows: Any) -> Any:
        return rows if self._rows is None else self._rows[rows]

    def _folder(self, key: str) -> Path:
        return self._store.path("features", self._stored_key(key))

    def _stored_key(self, key: str) -> str:
        return screened_key(key, self.screening.identity) if self.screening else key


def _read_column(file: Path, name: str) -> np.ndarray:
    columns = (table[name].to_numpy() for table in read_tables(file, [name]))
    return join_blocks(columns, pq.read_metadata(file).num_rows)


def read_heads(folder: Path) -> Heads:
    return Heads(**load_file(folder / HEADS_FILE))


def write_heads(folder: Path, heads: Heads) -> None:
    save_file({name: tensor.contiguous() for name, tensor in vars(heads).items()}, folder / HEADS_FILE)


def content_hash(content: bytes, caption: str) -> int:
    return hash64(content + caption.encode())


def describe_pair(pair: Pair, content: bytes) -> dict[str, object]:
    """A pair's row in its shard's table. `content` tells a true repeat from another pair under the same uid."""
    return {
        "uid": pair.uid,
        "hash": hash64(pair.uid.encode()),
        "content": content_hash(content, pair.caption),
        "caption": pair.caption,
        "locator": pair.locator,
        "name": pair.name,
    }


def write_shard(out: Path, pairs: list[dict[str, object]], skipped: list[Skipped], **arrays: np.ndarray) -> None:
    columns = {"uid": pa.string(), "hash": pa.uint64(), "content": pa.uint64()}
    schema = pa.schema(columns | {"caption": pa.string(), "locator": pa.string(), "name": pa.string()})
    pq.write_table(pa.Table.from_pylist(pairs, schema), out / "pairs.parquet")
    pq.write_table(pa.Table.from_pylist([vars(pair) for pair in skipped], SKIPPED_SCHEMA), out / "skipped.parquet")
    for name, array in arrays.items():
        np.save(out / f"{name}.npy", np.ascontiguousarray(array))


def unit_embeddings(
    features: Features, rows: Sequence[np.ndarray], device: torch.device | str = "cpu"
) -> Iterator[tuple[Tensor, Tensor]]:
    """Images and texts past the heads, for each array of rows."""
    heads = features.heads.fixed(device)
    return (heads.embed(image.to(device), text.to(device)) for image, text in features.stream(rows))


def sample_embeddings(features: Features, count: int, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
    """The unit embeddings of the first `count` pairs in the run's random order, or of all if there are fewer."""
    return next(unit_embeddings(features, [features.shuffled(features.seed, count)], device))


def blocks(rows: np.ndarray) -> list[np.ndarray]:
    """Of nearly one size: a product over only a few rows would round them differently."""
    return np.array_split(rows, -(-len(rows) // ROWS_PER_BLOCK)) if len(rows) else []


def sweep(rows: np.ndarray, measure: Callable[[np.ndarray], Arrays], crew: Crew) -> Iterator[Arrays]:
    """A pass over `rows`, which should be `as_stored`: what `measure` gives for each piece of them in turn."""
    return crew.map(measure, [(piece,) for piece in np.array_split(rows, pieces_for(len(rows)))] if len(rows) else [])


def for_each_row(
    features: Features, measure: Callable[[list[np.ndarray]], Iterable[np.ndarray]], crew: Crew
) -> np.ndarray:
    """A pass that gives each row a value. `measure` is given some blocks of rows, and gives the values of each."""
    rows = features.as_stored()
    pieces = sweep(rows, lambda piece: [join_blocks(measure(blocks(piece)), len(piece))], crew)
    return join_blocks((values for (values,) in pieces), len(rows), rows)
