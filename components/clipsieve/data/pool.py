"""Finds the shards of a pool or a target."""

import glob
from pathlib import Path

from clipsieve.data.pairs import Shard
from clipsieve.data.stored import StoredShard
from clipsieve.data.tars import TarShard
from clipsieve.errors import UserError
from clipsieve.pipeline.config.source import Source


def open_pool(source: Source, role: str) -> list[Shard]:
    """The shards of `source`, after the checks that take no time. Messages call the settings `ROLE.path` and so on."""
    suffix = ".parquet" if source.embeddings else ".tar"
    matches = [Path(match) for match in sorted(glob.glob(source.path or ""))]  # noqa: PTH207
    if not matches:
        raise UserError(f"{role}.path {source.path} does not exist; check the path")
    files = [file for match in matches for file in (sorted(match.rglob(f"*{suffix}")) if match.is_dir() else [match])]
    shards = [StoredShard(it, source.embeddings) if source.embeddings else TarShard(it) for it in files]
    for shard in shards:
        shard.check()
    if not any(shard.count() for shard in shards):
        raise UserError(f"{role}.path {source.path} holds no pairs; point it at {suffix} shards")
    return list(shards)
