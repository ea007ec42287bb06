"""What a subset version holds. It leaves the workdir, so it has no real image, and no uid that is a file's name."""

import hashlib
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from clipsieve.io.large_tables import read_tables, write_tables
from clipsieve.readers.decisions import Decisions, decisions_identity, decisions_table
from clipsieve.store.artifacts import Store, key_of
from clipsieve.versioning.subset_versions import Record

if TYPE_CHECKING:
    from clipsieve.features.stored import Features

CONTENT_FILE = "content.parquet"  # `uid`, `reason` and `content`, a hash of image and caption, in the subset's order
DECISIONS_FILE = "decisions.parquet"
# The prototypes' columns that a version holds. Their captions are the pool's, and `caption_uid` leads to them.
PROTOTYPE_UIDS = ("uid", "caption_uid", "members", "nearest_uids", "copy_of")
PROTOTYPE_FACTS = ("image", "synthetic", "member_count", "nearest_distances", "prototype_distance", "copy", "missed")
FILE_NAME = r"(?i)\.(avif|bmp|dcm|dicom|gif|ima|j2k|jp2|jpe?g|png|p[bgp]m|tiff?|webp)\b"


def write_contents(
    data: Path, selected: Path, pool: "Features", prototypes: str | None, decisions: str | None
) -> Record:
    """Write the subset's files into `data`, and describe them. The last two are what their writers returned."""
    from clipsieve.selection.pair_table import read_reasons, subset_rows

    subset = write_members(data, selected)
    contents, corrections, readable = _contents(pool), pool.corrections(), pool.census()
    pool_identity = _digest(readable.hashes, contents if readable is pool else _contents(readable))
    for row, caption in zip(pool.rows_of(list(corrections)), corrections.values(), strict=True):
        contents[row] = corrected_content(int(contents[row]), caption)
    rows = subset_rows(selected)
    reasons = read_reasons(selected).combine_chunks().take(rows)

    def described(table: pa.Table) -> pa.Table:
        ranks = table["rank"].to_numpy()
        its_reasons = reasons.take(ranks).cast(pa.string())
        return pa.table({"uid": table["uid"], "content": contents[rows[ranks]], "reason": its_reasons})

    write_tables(data / CONTENT_FILE, map(described, read_tables(subset, ["uid", "rank"])))

    # Scores are left out: they differ in their last digits between machines, and training never reads them.
    weights = pq.read_table(subset, columns=["weight"])["weight"].to_numpy().astype("f4")
    members = _digest(pool.hashes[rows], contents[rows], weights)
    return {
        "identity": key_of(members, prototypes, *filter(None, [decisions])),
        "pairs": len(rows),
        "pool": {"identity": pool_identity, "pairs": len(readable)},
    }


def _contents(pool: "Features") -> np.ndarray:
    """In uid order, so the pool's identity survives resharding."""
    contents = np.empty(len(pool), np.uint64)
    for key, rows, places in pool.by_shard(np.arange(len(pool))):
        contents[rows] = pool.shard_table(key, ["content"])["content"].to_numpy()[places]
    return contents


def write_members(data: Path, selected: Path) -> Path:
    """Copy `subset.npy`, and `subset.parquet` with public uids. Returns the latter's copy."""
    subset = selected / "subset.parquet"
    shutil.copyfile(selected / "subset.npy", data / "subset.npy")
    if all(with_public_uids(table).equals(table) for table in read_tables(subset, ["uid"])):
        shutil.copyfile(subset, data / subset.name)
    else:
        write_tables(data / subset.name, map(with_public_uids, read_tables(subset)))
    return data / subset.name


def member_tables(data: Path) -> Iterator[pa.Table]:
    """The subset of a version, with the columns of CONTENT_FILE. Older versions have no `reason`."""
    tables = zip(read_tables(data / "subset.parquet"), read_tables(data / CONTENT_FILE), strict=True)
    for members, contents in tables:
        members = with_public_uids(members)  # older versions hold their uids as they were given
        members = members.set_column(0, "uid", members["uid"].cast(pa.large_string()))  # joined, they can pass 2 GB
        contents = contents.drop_columns("uid")
        yield pa.table([*members.columns, *contents.columns], members.column_names + contents.column_names)


def read_members(data: Path) -> pa.Table:
    return pa.concat_tables(member_tables(data))


def corrected_content(content: int, caption: str) -> int:
    """From the hash of the pair as the pool has it, so that no image is read."""
    return int(key_of(content, caption)[:16], 16)


def write_decisions(data: Path, decisions: Decisions, with_texts: bool) -> str | None:
    """Returns their identity, if there are any. Captions and notes stay behind, unless `with_texts`."""
    if not decisions:
        return None
    table = with_public_uids(decisions_table(decisions))
    table = table.append_column("corrected", table["caption"].is_valid())
    pq.write_table(table if with_texts else table.drop_columns(["caption", "note"]), data / DECISIONS_FILE)
    return key_of(decisions_identity(decisions), with_texts)


def read_shared_decisions(data: Path) -> pa.Table | None:
    return pq.read_table(data / DECISIONS_FILE) if (data / DECISIONS_FILE).is_file() else None


def write_prototypes(data: Path, synthesized: Path, store: Store, with_captions: bool) -> str:
    """Copy the table and the generated images, and return their identity. Copies of real images stay behind."""
    from clipsieve.synthesis.output import pair_tables

    folder, pairs = data / "synthetic", []
    shared = {*PROTOTYPE_UIDS, *PROTOTYPE_FACTS} | ({"caption"} if with_captions else set())

    def public(table: pa.Table) -> pa.Table:
        pairs.extend(table.drop_columns("members").to_pylist())
        return with_public_uids(table.select([name for name in table.column_names if name in shared]), PROTOTYPE_UIDS)

    folder.mkdir()
    write_tables(folder / "pairs.parquet", map(public, pair_tables(synthesized)))
    images = [pair["image"] for pair in pairs if pair["synthetic"] and not pair["copy"]]
    for name in images:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(synthesized / name, folder / name)
    digests = [store.digest(synthesized / name) for name in images]
    identity = key_of([(pair["uid"], pair["caption"]) for pair in pairs], digests)
    return key_of(identity, "with captions") if with_captions else identity


def public_uid(uid: str) -> str:
    """A file's name may name a patient, so it is replaced by the hash that stands for it in `subset.npy`."""
    return hashlib.sha256(uid.encode()).hexdigest()[:32] if re.search(FILE_NAME, uid, re.ASCII) else uid


def with_public_uids(table: pa.Table, columns: Collection[str] = ("uid",)) -> pa.Table:
    """Each of the columns holds uids, or lists of them."""

    def public(uids: pa.Array) -> pa.Array:
        if pa.types.is_nested(uids.type):
            return type(uids).from_arrays(uids.offsets, public(uids.values), uids.type)
        is_name = pc.match_substring_regex(uids, FILE_NAME).fill_null(False)
        hashes = pa.array(map(public_uid, uids.filter(is_name).to_pylist()), uids.type)
        return pc.replace_with_mask(uids, is_name, hashes)

    for place, column in enumerate(table.schema):
        if column.name in columns:
            chunks = [public(chunk) for chunk in table[place].chunks]
            table = table.set_column(place, column, pa.chunked_array(chunks, column.type))
    return table


def _digest(*arrays: np.ndarray) -> str:
    return key_of([hashlib.sha256(np.ascontiguousarray(array).data).hexdigest() for array in arrays])
