"""Lists a shard's readable pairs without a model, and then writes the features of any that are chosen from the list."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clipsieve.features.screened import SCREENED
from clipsieve.features.stored import describe_pair, write_shard
from clipsieve.io.images import UnreadableImage, decode_image
from clipsieve.io.prefetch import map_ahead
from clipsieve.io.rows import row_file
from clipsieve.readers.pairs import Pair, Shard, Skipped
from clipsieve.store.artifacts import Summary

ARRAYS = "image", "text", "thumbnail"
DECODED_AHEAD = 32
IMAGES_PER_FETCH = 1024


def write_census(items: Iterable[Pair | Skipped], advance: Callable[[int], None], out: Path) -> Summary:
    """Each image is decoded, as small as its format allows, so that readable means what it does in embedding."""
    pairs: list[dict[str, object]] = []
    skipped, pairs_before = [], []
    for result in map_ahead(_described, items, ahead=DECODED_AHEAD):
        advance(1)
        if isinstance(result, Skipped):
            skipped.append(result)
            pairs_before.append(len(pairs))
        else:
            pairs.append(result)
    write_shard(out, pairs, skipped, pairs_before=np.array(pairs_before, np.int64))
    return {"pairs": len(pairs), "cut_captions": 0}


def _described(item: Pair | Skipped) -> dict[str, object] | Skipped:
    if isinstance(item, Skipped):
        return item
    try:
        decode_image(item.image, enough=1)
    except UnreadableImage as error:
        return Skipped(item.uid, str(error))
    return describe_pair(item, item.image)


def write_chosen(
    shard: Shard,
    census: Path,
    out: Path,
    *,
    choose: Callable[[pa.Table], np.ndarray],
    lists_others: bool,
    earlier: Iterable[Path],
    embed: Callable[[Iterable[Pair], Path], object],
    is_cut: Callable[[list[str]], np.ndarray],
) -> Summary:
    """`choose` flags rows of the census. Only those that no folder of `earlier` features holds go to `embed`."""
    listed = pq.read_table(census / "pairs.parquet")
    rows = np.flatnonzero(choose(listed)).tolist()
    missing = dict(zip(rows, listed.take(np.array(rows, int)).to_pylist(), strict=True))
    pairs, found, failures = dict(missing), [], {}
    for folder in earlier:
        found += _take_found(folder, missing)
    if missing:
        with tempfile.TemporaryDirectory(dir=out) as fresh:
            embed(_with_images(shard, list(missing.values())), Path(fresh))
            found += _take_found(Path(fresh), missing)
            failures = {it["uid"]: it["reason"] for it in pq.read_table(Path(fresh, "skipped.parquet")).to_pylist()}

    held = [pair for row, pair in pairs.items() if row not in missing]
    arrays = {name: np.empty((0, 0)) for name in ARRAYS}
    if held:
        order = np.argsort(np.concatenate([its_rows for its_rows, _ in found]))
        arrays = {name: np.concatenate([part[name] for _, part in found])[order] for name in ARRAYS}
    reasons = dict.fromkeys(set(range(len(listed))) - set(pairs), SCREENED) if lists_others else {}
    reasons |= {row: failures[pair["uid"]] for row, pair in missing.items()}
    write_shard(out, held, _skipped(census, listed["uid"].to_pylist(), reasons), **arrays)
    cut = int(is_cut([pair["caption"] for pair in held]).sum()) if held else 0
    return {"pairs": len(held), "cut_captions": cut, "widths": [arrays["image"].shape[1], arrays["text"].shape[1]]}


def _with_images(shard: Shard, pairs: list[dict]) -> Iterator[Pair]:
    for start in range(0, len(pairs), IMAGES_PER_FETCH):
        some = pairs[start : start + IMAGES_PER_FETCH]
        for pair, image in zip(some, shard.images([pair["locator"] for pair in some]), strict=True):
            yield Pair(pair["uid"], pair["caption"], image, pair["locator"], pair["name"])


def _take_found(folder: Path, missing: dict[int, dict]) -> list[tuple[list[int], dict[str, np.ndarray]]]:
    """The rows of `missing` that `folder` holds, with their arrays, if there are any. They then leave `missing`."""
    stored = pq.read_table(folder / "pairs.parquet", columns=["uid", "locator"]).to_pydict()
    place_of = {name: place for place, name in enumerate(zip(stored["uid"], stored["locator"], strict=True))}
    places = {row: place_of[name] for row, it in missing.items() if (name := (it["uid"], it["locator"])) in place_of}
    if not places:
        return []
    for row in places:
        del missing[row]
    wanted = np.array(list(places.values()))
    return [(list(places), {name: row_file(folder, name).read(wanted) for name in ARRAYS})]


def _skipped(census: Path, uids: list[str], reasons: dict[int, str]) -> list[Skipped]:
    """The unreadable pairs and the rows with `reasons`, in the shard's order, by which their origins are found."""
    unreadable = [Skipped(**row) for row in pq.read_table(census / "skipped.parquet").to_pylist()]
    placed = [*zip(np.load(census / "pairs_before.npy") - 0.5, unreadable, strict=True)]
    placed += [(row, Skipped(uids[row], reason)) for row, reason in reasons.items()]
    return [pair for _, pair in sorted(placed, key=lambda it: it[0])]
