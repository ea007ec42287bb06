"""What can be done with the files of a subset version: restore and export them."""

import io
import json
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, count, islice
from pathlib import Path

from clipsieve.errors import UserError
from clipsieve.io.images import extension_of
from clipsieve.io.metadata import without_metadata
from clipsieve.progress import progress
from clipsieve.readers.decisions import read_decisions
from clipsieve.readers.pairs import Pair, Shard
from clipsieve.versioning.dvc_project import Project
from clipsieve.versioning.private import read_private
from clipsieve.versioning.subset_contents import (
    DECISIONS_FILE,
    corrected_content,
    public_uid,
    read_members,
    read_shared_decisions,
)
from clipsieve.versioning.subset_versions import SubsetVersion, fetched


def require_vacant(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists already; name a new or empty folder")
    out.parent.mkdir(parents=True, exist_ok=True)


def restore(project: Project, version: SubsetVersion, out: Path) -> int:
    """Returns the number of pairs."""
    with fetched(project, version, near=out.parent) as files:
        files.replace(out)
    return int(version.record["pairs"])


def corrected_captions(subset: Path, private: Path, decisions_file: str | None) -> dict[str, str]:
    """For those of a version's pairs that have one, by uid. The file is read only if nothing else holds them."""
    if (shared := read_shared_decisions(subset)) is None:
        return {}
    wanted = set(shared["uid"].filter(shared["corrected"]).to_pylist()) & set(read_members(subset)["uid"].to_pylist())
    whole = shared if "caption" in shared.column_names else read_private(private, DECISIONS_FILE)
    captions = dict(zip(whole["uid"].to_pylist(), whole["caption"].to_pylist(), strict=True)) if whole else {}
    if wanted and not whole and decisions_file:
        captions = {public_uid(uid): decision.caption for uid, decision in read_decisions(decisions_file).items()}
    if missing := [uid for uid in wanted if not captions.get(uid)]:
        raise UserError(
            f"{len(missing):,} of the subset's captions were corrected, and a version holds no caption; "
            "use the workdir in which it was made, or set select.decisions to the file that it was made with"
        )
    return {uid: captions[uid] for uid in wanted}


def export(
    subset: Path, pool: list[Shard], out: Path, captions: Mapping[str, str], *, per_shard: int, check_content: bool
) -> None:
    """Write the subset's pairs as WebDataset shards: all of them, or nothing. `captions` are the corrected ones."""
    members = read_members(subset)
    rows = {uid: row for row, uid in enumerate(members["uid"].to_pylist())}

    def fields(pair: Pair) -> dict[str, object]:
        return {name: members[name][rows[public_uid(pair.uid)]].as_py() for name in ("rank", "score", "weight")}

    def checked() -> Iterator[Pair]:
        from clipsieve.features.stored import content_hash

        missing, contents = set(rows), members["content"].to_numpy()
        with progress("export", len(rows), "pairs") as advance:
            for pair in (item for shard in pool if missing for item in shard.read() if isinstance(item, Pair)):
                if (uid := public_uid(pair.uid)) not in missing:
                    continue
                content = content_hash(pair.image, pair.caption)
                if uid in captions:
                    content, pair = corrected_content(content, captions[uid]), replace(pair, caption=captions[uid])
                if not check_content or content == int(contents[rows[uid]]):
                    missing.remove(uid)
                    yield pair
                advance(1)
        if missing:
            raise UserError(
                f"{len(missing):,} of the subset's {len(rows):,} pairs, such as {min(missing)}, are not in the pool "
                "or have changed since; set pool.path to the pool that the subset was chosen from"
                + ", and select.decisions to its decisions"
                * (not missing.isdisjoint(captions))
            )

    with tempfile.TemporaryDirectory(prefix=".clipsieve-", dir=out.parent) as folder:
        written = write_shards(draft := Path(folder, "shards"), checked(), fields, per_shard)
        shards = sorted(draft.glob("*.tar"))
        sizes = {shard.name: min(per_shard, written - number * per_shard) for number, shard in enumerate(shards)}
        (draft / "sizes.json").write_text(json.dumps(sizes))  # open_clip's trainer reads the length from it
        draft.replace(out)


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
