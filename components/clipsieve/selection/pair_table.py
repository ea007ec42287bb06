"""The table of pairs: all that a run knows of each pair of the pool. It is joined column by column.

The readable pairs come first, in the order of their rows, and then the skipped ones.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from clipsieve.features.decided import Decided
from clipsieve.features.fates import NO_TWIN, Fate, read_details, read_twins
from clipsieve.features.index import REPEAT
from clipsieve.features.screened import SCREENED
from clipsieve.features.stored import Features
from clipsieve.features.subsets import read_subset
from clipsieve.io.large_tables import read_tables
from clipsieve.methods.blockwise import join_blocks
from clipsieve.readers.formats.stored import StoredShard
from clipsieve.readers.formats.webdataset import TarShard
from clipsieve.readers.origins import POOL_PREFIX, TEXT, Origins, concatenated
from clipsieve.readers.pairs import Shard
from clipsieve.selection.choose import Selection, Why
from clipsieve.selection.score_files import scores_by_row

CHOICES_FILE = "choices.parquet"
FATES = "selected", "left_out", "rejected", "skipped"
NOT_PICKED = Fate.BUDGET, Fate.GATE, Fate.OUT_OF_REACH
# A selected pair's reason is its `Why`, and any other's is its `Fate`.
REASONS = [reason.name.lower() for reason in (*Why, *Fate)]


def write_choices(out: Path, chosen: Selection) -> dict[str, int]:
    """Record each row's `reason`, `rank`, `score` and `nearest_target`, and count the selected by reason."""
    reasons, ranks = chosen.fates + len(Why), np.full(len(chosen.fates), -1)
    reasons[chosen.rows], ranks[chosen.rows] = chosen.reasons, np.arange(len(chosen.rows))
    table = chosen.seen.append_column("reason", pa.DictionaryArray.from_arrays(reasons, REASONS))
    pq.write_table(table.append_column("rank", _unless(ranks, -1)), out / CHOICES_FILE)
    return {Why(why).name.lower(): int(count) for why, count in enumerate(np.bincount(chosen.reasons)) if count}


def read_reasons(select: Path) -> pa.ChunkedArray:
    return pa.chunked_array(
        table["reason"].combine_chunks() for table in read_tables(select / CHOICES_FILE, ["reason"])
    )


def subset_rows(select: Path) -> np.ndarray:
    """Best first. It reads no uid."""
    ranks = (table["rank"].fill_null(-1).to_numpy() for table in read_tables(select / CHOICES_FILE, ["rank"]))
    ranked = join_blocks(ranks, pq.read_metadata(select / CHOICES_FILE).num_rows)
    rows = np.flatnonzero(ranked >= 0)
    return join_blocks([rows], len(rows), ranked[rows])


def both_ways(twins: np.ndarray, reasons: pa.ChunkedArray) -> np.ndarray:
    """`twins` are hygiene's. Where an earlier pick stayed in place of its twin, it is the twin that repeats it."""
    repeats = np.flatnonzero(np.asarray(pc.equal(reasons, "earlier_subset")) & (twins != NO_TWIN))
    repeats = repeats[np.asarray(pc.equal(reasons.take(twins[repeats]), "duplicate"))]
    turned = twins.copy()
    turned[twins[repeats]], turned[repeats] = repeats, NO_TWIN
    return turned


def pair_table(
    pool: Features,
    shards: Mapping[str, Shard],
    origins: Origins,
    *,
    hygiene: Path | None,
    score: Path,
    select: Path,
    decided: Decided,
) -> pa.Table:
    """`shards` are by the key of their features. The paths are the folders of those stages."""
    readable, skipped = as_read(pool, shards, origins)
    choices, scores = pq.read_table(select / CHOICES_FILE), scores_by_row(pool, score)
    twins, details = read_twins(pool, hygiene), read_details(pool, hygiene, np.arange(len(pool)))
    reasons = pc.index_in(choices["reason"], pa.array(REASONS)).to_numpy()
    fates = np.array([0] * len(Why) + [1 if fate in NOT_PICKED else 2 for fate in Fate], np.int8)[reasons]
    corrected = _by_row(len(pool), decided.captions)
    decisions = decided.by_row.items()
    columns = {
        "uid": pool.uids,
        "origin": readable["origin"],
        "filepath": readable["filepath"],
        "caption": pc.coalesce(corrected, readable["caption"]) if decided.captions else readable["caption"],
        "fate": _coded(fates, FATES),
        "reason": _coded(reasons, REASONS),
        "rank": choices["rank"],
        "weight": read_subset(select)["weight"].take(choices["rank"]),
        "score": choices["score"],
        **scores,
        "twin": pool.uids.take(_unless(both_ways(twins, choices["reason"]), NO_TWIN)),
        "nearest_target": choices["nearest_target"].cast(TEXT),
        "detail": details,
        "original_caption": readable["caption"].take(
            pa.array(np.arange(len(pool)), mask=np.asarray(corrected.is_null()))
        ),
        "decision": _by_row(len(pool), {row: decision.action for row, decision in decisions}),
        "reviewer": _by_row(len(pool), {row: decision.reviewer for row, decision in decisions}),
        "note": _by_row(len(pool), {row: decision.note for row, decision in decisions}),
    }
    own = [name for name in readable.column_names if name.startswith(POOL_PREFIX)]
    skipped = skipped.set_column(1, "reason", skipped["reason"].dictionary_encode())
    skipped = skipped.append_column("fate", _coded(np.full(len(skipped), FATES.index("skipped")), FATES))
    table = pa.table(columns | {name: readable[name] for name in own})
    table = pa.concat_tables([table, skipped], promote_options="permissive").unify_dictionaries()

    taken, names = {name.casefold() for name in table.column_names}, {}
    for name in own:
        short = name.removeprefix(POOL_PREFIX)
        names[name] = name if short.casefold() in taken else short
    metadata = {
        "clipsieve.scores": json.dumps(list(scores)),
        "clipsieve.pool_columns": json.dumps(list(names.values())),
    }
    return table.rename_columns(names).replace_schema_metadata(metadata)


def as_read(pool: Features, shards: Mapping[str, Shard], origins: Origins) -> tuple[pa.Table, pa.Table]:
    """The readable pairs by row, and the skipped ones with their `reason`. Both have their origins and columns."""
    described, stored, skipped, places, skipped_places, start = [], [], [], [], [], 0
    for key, folder in pool.shard_folders().items():
        described.append(records := origins.of(shards[key]))
        stored.append(pq.ParquetFile(folder / "pairs.parquet").read(["uid", "caption", "locator"]))
        skipped.append(pq.ParquetFile(folder / "skipped.parquet").read())
        found, others = _places(shards[key], records, stored[-1], len(skipped[-1]))
        places.append(start + found)
        skipped_places.append(np.where(others < 0, -1, start + others))
        start += len(records)
    blank = pa.schema(dict.fromkeys(("origin", "filepath", "locator"), TEXT)).empty_table()
    records, place = concatenated([blank, *described]).drop_columns("locator"), np.concatenate(places)
    pairs = pa.concat_tables(stored).select(["uid", "caption"]).cast(pa.schema({"uid": TEXT, "caption": TEXT}))
    rows = pool.places_in_all_shards([len(table) for table in stored])
    readable = records.take(place[rows]).append_column("caption", pairs["caption"].take(rows))

    repeats = np.delete(np.arange(len(pairs)), rows)
    repeated = pairs.take(repeats).append_column("reason", pa.array([REPEAT] * len(repeats), pa.string()))
    left = pa.concat_tables([*skipped, repeated], promote_options="permissive")
    if pool.screening:
        left = _with_screened_captions(left, pool.census())
    their_records = records.take(_unless(np.concatenate([*skipped_places, place[repeats]]), -1))
    return readable, pa.table([*left.columns, *their_records.columns], left.column_names + records.column_names)


def _with_screened_captions(skipped: pa.Table, census: Features) -> pa.Table:
    is_screened = pc.equal(skipped["reason"], SCREENED).combine_chunks()
    captions = pa.array(census.column("caption", census.rows_of(skipped["uid"].filter(is_screened))), TEXT)
    filled = pc.replace_with_mask(skipped["caption"].combine_chunks(), is_screened, captions)
    return skipped.set_column(skipped.column_names.index("caption"), "caption", filled)


def origins_of(features: Features, shards: Mapping[str, Shard], origins: Origins, rows: np.ndarray) -> list[str]:
    """For a few rows of a pool or a target. Only their own shards are read."""
    found = np.empty(len(rows), object)
    for key, positions, places in features.by_shard(rows):
        shard, pairs = shards[key], features.shard_table(key, ["locator", "name"])
        if isinstance(shard, TarShard) and "name" in pairs.column_names:  # spares a pass, or a download
            found[positions] = [f"{name} in {shard.name}" for name in pairs["name"].take(places).to_pylist()]
        else:
            records = origins.of(shard)
            found[positions] = records["origin"].take(_places(shard, records, pairs, 0)[0][places]).to_pylist()
    return list(found)


def _places(shard: Shard, records: pa.Table, pairs: pa.Table, skipped: int) -> tuple[np.ndarray, np.ndarray]:
    """Where a shard's stored pairs stand among its `records`, and where its skipped ones do, or −1."""
    if len(records) == len(pairs):
        found = np.arange(len(pairs))
    elif isinstance(shard, StoredShard):
        found = np.flatnonzero(shard.usable(*shard.vectors()))
    else:
        found = pc.index_in(pairs["locator"].cast(TEXT), records["locator"].combine_chunks()).to_numpy()
    others = np.delete(np.arange(len(records)), found)
    return found, others if len(others) == skipped else np.full(skipped, -1)


def _by_row(count: int, texts: Mapping[int, str]) -> pa.Array:
    """Null in the other rows, and for an empty text."""
    places = np.full(count, -1)
    places[list(texts)] = np.arange(len(texts))
    return pa.array([text or None for text in texts.values()], TEXT).take(_unless(places, -1))


def _coded(codes: np.ndarray, names: Sequence[str]) -> pa.DictionaryArray:
    return pa.DictionaryArray.from_arrays(codes.astype(np.int32), names)


def _unless(values: np.ndarray, missing: int) -> pa.Array:
    return pa.array(values, mask=values == missing)
