"""Joins the shards of stored features into one index in uid order, and accounts for every pair that is not in it.

Cached runs ask how many pairs may be unreadable too, so this imports no torch.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from clipsieve.errors import UserError
from clipsieve.features.screened import SCREENED
from clipsieve.readers.pairs import NOT_DOWNLOADED, UNCERTAIN
from clipsieve.store.artifacts import Artifact, Summary

REPEAT = "exact repeat of a pair with the same uid"
ALWAYS_TOLERATED = 10  # unreadable pairs; in a small pool a single one is already a large share
SKIPPED_SCHEMA = pa.schema({"uid": pa.string(), "reason": pa.string()})
LARGE_SKIPPED = pa.schema(dict.fromkeys(SKIPPED_SCHEMA.names, pa.large_string()))  # sorting joins each column


def write_index(out: Path, role: str, shards: Sequence[Artifact], names: Sequence[str]) -> Summary:
    """`shards` hold the features of the pool or the target, and `names` are what messages call them."""
    index, skipped = build_index([shard.path for shard in shards], names, role)
    pq.write_table(index, out / f"{role}.parquet")
    pq.write_table(skipped, out / ("skipped.parquet" if role == "pool" else "target_skipped.parquet"))
    return {
        "pairs": len(index),
        "skipped": len(skipped),
        "cut_captions": sum(shard.summary["cut_captions"] for shard in shards),
        "reasons": dict(Counter(skipped["reason"].to_pylist())),
    }


def build_index(folders: Sequence[Path], names: Sequence[str], role: str) -> tuple[pa.Table, pa.Table]:
    """The index (`uid`, `hash`, `shard`, `place`) and the skipped pairs (`uid`, `reason`) of these shards."""
    index = pa.concat_tables(_placed(folder, shard) for shard, folder in enumerate(folders)).sort_by("uid")
    skipped = [pq.read_table(folder / "skipped.parquet").cast(LARGE_SKIPPED) for folder in folders]

    repeats = np.flatnonzero(pc.equal(index["uid"][1:], index["uid"][:-1]).to_numpy()) + 1
    content = index["content"].to_numpy()
    if len(clashes := repeats[content[repeats] != content[repeats - 1]]):
        first, second = index.slice(clashes[0] - 1, 2).to_pylist()
        raise UserError(
            f"the {role} gives the uid {first['uid']} to different pairs, in {names[first['shard']]} and "
            f"{names[second['shard']]}; make the uids distinct, or remove them so that they are derived from content"
        )
    if len(repeats):
        skipped.append(pa.table([index["uid"].take(repeats), [REPEAT] * len(repeats)], schema=LARGE_SKIPPED))
        index = index.take(np.delete(np.arange(len(index)), repeats))
    return index.drop_columns("content"), pa.concat_tables(skipped).sort_by("uid")


def _placed(folder: Path, shard: int) -> pa.Table:
    pairs = pq.read_table(folder / "pairs.parquet", columns=["uid", "hash", "content"])
    pairs = pairs.set_column(0, "uid", pairs["uid"].cast(pa.large_string()))  # 128M uids pass 2 GB
    pairs = pairs.append_column("shard", pa.array(np.full(len(pairs), shard, np.int32)))
    return pairs.append_column("place", pa.array(np.arange(len(pairs), dtype=np.int32)))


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
