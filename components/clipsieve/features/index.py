"""Joins the shards of stored features into one index in uid order, and accounts for every pair that is not in it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from clipsieve.errors import UserError
from clipsieve.features.stored import SKIPPED_SCHEMA

REPEAT = "exact repeat of a pair with the same uid"
LARGE_SKIPPED = pa.schema(dict.fromkeys(SKIPPED_SCHEMA.names, pa.large_string()))  # sorting joins each column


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
