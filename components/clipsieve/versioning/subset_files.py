"""What can be done with the files of a subset version: compare, restore and export them."""

import io
import json
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, count, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from clipsieve.errors import UserError
from clipsieve.features.subsets import read_subset
from clipsieve.io.images import extension_of
from clipsieve.io.metadata import without_metadata
from clipsieve.progress import progress
from clipsieve.readers.pairs import Pair, Shard
from clipsieve.versioning.subset_contents import CONTENT_FILE, public_uid, with_public_uids


def compare(first: Path, second: Path) -> pa.Table:
    """`uid` and `change` for each pair of either: added, removed, edited, reweighted or kept."""
    both = _members(first).join(_members(second), "uid", join_type="full outer", right_suffix="_after")
    changes = {
        "added": pc.is_null(both["content"]),
        "removed": pc.is_null(both["content_after"]),
        "edited": pc.not_equal(both["content"], both["content_after"]),
        "reweighted": pc.not_equal(both["weight"], both["weight_after"]),
    }
    change = pc.case_when(pc.make_struct(*changes.values(), field_names=list(changes)), *changes, "kept")
    return pa.table({"uid": both["uid"], "change": change}).sort_by("uid")


def require_vacant(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists already; name a new or empty folder")
    out.parent.mkdir(parents=True, exist_ok=True)


def export(subset: Path, pool: list[Shard], out: Path, *, per_shard: int, check_content: bool) -> None:
    """Write the subset's pairs as WebDataset shards: all of them, or nothing."""
    members = _members(subset)
    rows = {uid: row for row, uid in enumerate(members["uid"].to_pylist())}

    def fields(pair: Pair) -> dict[str, object]:
        return {name: members[name][rows[public_uid(pair.uid)]].as_py() for name in ("rank", "score", "weight")}

    def checked() -> Iterator[Pair]:
        from clipsieve.features.stored import describe_pair

        missing, contents = set(rows), members["content"].to_numpy()
        with progress("export", len(rows), "pairs") as advance:
            for pair in (item for shard in pool if missing for item in shard.read() if isinstance(item, Pair)):
                if (uid := public_uid(pair.uid)) not in missing:
                    continue
                if not check_content or describe_pair(pair, pair.image)["content"] == int(contents[rows[uid]]):
                    missing.remove(uid)
                    yield pair
                advance(1)
        if missing:
            raise UserError(
                f"{len(missing):,} of the subset's {len(rows):,} pairs, such as {min(missing)}, are not in the pool "
                "or have changed since; set pool.path to the pool that the subset was chosen from"
            )

    with tempfile.TemporaryDirectory(prefix=".clipsieve-", dir=out.parent) as folder:
        written = write_shards(draft := Path(folder, "shards"), checked(), fields, per_shard)
        shards = sorted(draft.glob("*.tar"))
        sizes = {shard.name: min(per_shard, written - number * per_shard) for number, shard in enumerate(shards)}
        (draft / "sizes.json").write_text(json.dumps(sizes))  # open_clip's trainer reads the length from it
        draft.replace(out)


def _members(subset: Path) -> pa.Table:
    members = with_public_uids(read_subset(subset))  # older versions hold their uids as they were given
    members = members.set_column(0, "uid", members["uid"].cast(pa.large_string()))  # sorting joins the column
    return members.append_column("content", pq.read_table(subset / CONTENT_FILE)["content"])


def write_shards(
    folder: Path,
    pairs: Iterable[Pair],
    fields: Callable[[Pair], Mapping[str, object]] = lambda pair: {},
    per_shard: int = 10_000,
) -> int:
    """Returns the number of pairs. Keys are running numbers, since other readers cut a key at its first dot; each
    sample's JSON has its `uid`, its `original_id` and its `fields`."""
    folder.mkdir(parents=True, exist_ok=True)
    remaining, written = iter(pairs), 0
    for shard, first in zip(count(), remaining):
        with tarfile.open(folder / f"{shard:05}.tar", "w") as archive:
            for pair in chain([first], islice(remaining, per_shard - 1)):
                image = without_metadata(pair.image)
                record = json.dumps({**fields(pair), "uid": pair.uid, "original_id": pair.name})
                members = {extension_of(image): image, "txt": pair.caption.encode(), "json": record.encode()}
                for extension, content in members.items():
                    header = tarfile.TarInfo(f"{written:09}.{extension}")
                    header.size = len(content)
                    archive.addfile(header, io.BytesIO(content))
                written += 1
    return written
