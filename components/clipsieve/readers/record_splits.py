"""Splits that samples name in their JSON records, as img2dataset saves a table's `split` column."""

from dataclasses import replace

from clipsieve.readers.entries import Entry, record_splits
from clipsieve.readers.splits import report_left_out, split_filter
from clipsieve.readers.tars import TarShard
from clipsieve.settings.source import Source

# Reading every record of a large pool takes long, so that is done only if one of these names a split.
SHARDS_SAMPLED, ENTRIES_SAMPLED = 8, 64


def shards_of_wanted_splits(shards: list[TarShard], source: Source, role: str) -> list[TarShard]:
    if not any(shard.starts_with_splits() for shard in _spread(shards, SHARDS_SAMPLED)):
        return shards
    present = (split for shard in shards for split in shard.splits().values())
    splits, kept = split_filter(source, role, present), []
    for shard in shards:
        by_offset = shard.splits()
        unwanted = frozenset(offset for offset, split in by_offset.items() if not splits.keeps(split))
        if not unwanted or len(unwanted) < len(by_offset):
            kept.append(replace(shard, source=shard.source.with_splits(splits.wanted), left_out=unwanted))
    report_left_out(splits.left_out, role, source.path or "", "samples", kept=bool(kept))
    return kept


def entries_of_wanted_splits(entries: list[Entry], source: Source, role: str) -> tuple[list[Entry], Source]:
    """Also returns the source to read them with."""
    if not any(record_splits(_spread(entries, ENTRIES_SAMPLED), source)):
        return entries, source
    present = list(record_splits(entries, source))
    splits = split_filter(source, role, present)
    kept = [entry for entry, split in zip(entries, present, strict=True) if splits.keeps(split)]
    report_left_out(splits.left_out, role, source.path or "", "samples", kept=bool(kept))
    return kept, source.with_splits(splits.wanted)


def _spread(items: list, count: int) -> list:
    return items[:: -(-len(items) // count)]
