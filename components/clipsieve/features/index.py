"""Joins the shards of stored features into one index in uid order, and accounts for every pair that is not in it.

Cached runs ask how many pairs may be unreadable too, so this imports no torch.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from clipsieve.errors import UserError
from clipsieve.features.screened import SCREENED
from clipsieve.io.large_tables import Tables, read_tables, sorted_tables, write_tables
from clipsieve.readers.pairs import NOT_DOWNLOADED, UNCERTAIN
from clipsieve.store.artifacts import Artifact, Summary

REPEAT = "exact repeat of a pair with the same uid"
ALWAYS_TOLERATED = 10  # unreadable pairs; in a small pool a single one is already a large share
SKIPPED_SCHEMA = pa.schema({"uid": pa.string(), "reason": pa.string()})


def write_index(out: Path, role: str, shards: Sequence[Artifact], names: Sequence[str]) -> Summary:
    """`shards` hold the features of the pool or the target, and `names` are what messages call them."""
    index, skipped = out / f"{role}.parquet", out / ("skipped.parquet" if role == "pool" else "target_skipped.parquet")
    build_index([shard.path for shard in shards], names, role, index, skipped)
    reasons = Counter(chain.from_iterable(table["reason"].to_pylist() for table in read_tables(skipped, ["reason"])))
    return {
        "pairs": pq.read_metadata(index).num_rows,
        "skipped": reasons.total(),
        "cut_captions": sum(shard.summary["cut_captions"] for shard in shards),
        "reasons": dict(reasons),
    }


def build_index(folders: Sequence[Path], names: Sequence[str], role: str, index: Path, skipped: Path) -> None:
    """Write the index (`uid`, `hash`, `shard`, `place`) and the skipped pairs (`uid`, `reason`) of these shards."""
    placed = (_placed(folder, shard) for shard, folder in enumerate(folders))
    repeats = skipped.with_name("repeats.parquet")
    with pq.ParquetWriter(repeats, SKIPPED_SCHEMA) as writer:
        write_tables(index, _distinct(sorted_tables(placed, "uid, shard, place", index.parent), writer, names, role))
    unread = (pq.ParquetFile(folder / "skipped.parquet").read(use_threads=False) for folder in folders)
    write_tables(skipped, sorted_tables(chain(unread, read_tables(repeats)), "uid, reason", index.parent))
    repeats.unlink()


def _placed(folder: Path, shard: int) -> pa.Table:
    pairs = pq.ParquetFile(folder / "pairs.parquet").read(["uid", "hash", "content"], use_threads=False)
    pairs = pairs.append_column("shard", pa.array(np.full(len(pairs), shard, np.int32)))
    return pairs.append_column("place", pa.array(np.arange(len(pairs), dtype=np.int32)))


def _distinct(in_order: Tables, repeated: pq.ParquetWriter, names: Sequence[str], role: str) -> Iterator[pa.Table]:
    """The first pair of each uid. The others go to `repeated`."""
    last: list[pa.Table] = []  # the row before, which the first may repeat
    for table in in_order:
        pairs = pa.concat_tables([*last, table]).combine_chunks()
        repeats = np.flatnonzero(pc.equal(pairs["uid"][1:], pairs["uid"][:-1]).to_numpy()) + 1
        content = pairs["content"].to_numpy()
        if len(clashes := repeats[content[repeats] != content[repeats - 1]]):
            first, second = pairs.slice(clashes[0] - 1, 2).to_pylist()
            raise UserError(
                f"the {role} gives the uid {first['uid']} to different pairs, in {names[first['shard']]} and "
                f"{names[second['shard']]}; make the uids distinct, or remove them so that they are derived "
                "from content"
            )
        if len(repeats):
            repeated.write(pa.table([pairs["uid"].take(repeats), [REPEAT] * len(repeats)], schema=SKIPPED_SCHEMA))
        yield pairs.take(np.delete(np.arange(len(pairs)), repeats)[len(last) :]).drop_columns("content")
        last = [pairs[-1:]]


def require_readable(role: str, kept: int, reasons: Mapping[str, int], max_unreadable: float) -> None:
    """`reasons` counts the skipped pairs."""
    read = kept + sum(reasons.values())
    reasons = {reason: count for reason, count in reasons.items() if reason != SCREENED}
    unreadable = sum(count for reason, count in reasons.items() if reason not in (REPEAT, NOT_DOWNLOADED, UNCERTAIN))
    if not kept or unreadable > max(ALWAYS_TOLERATED, max_unreadable * read):
        advice = "mend them, or raise embed.max_unreadable" if kept else f"check {role}.path"
        raise UserError(
            f"{unreadable:,} of the {role}'s {read:,} pairs are unreadable ({main_causes(reasons)}); {advice}"
        )


def main_causes(reasons: Mapping[str, int]) -> str:
    return ", ".join(f"{reason}: {count:,}" for reason, count in Counter(reasons).most_common(3))
