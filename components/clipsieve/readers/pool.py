"""Finds the shards of a pool or a target."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from clipsieve.errors import UserError, redact
from clipsieve.io.files import find_file, fixed_part, is_url, list_files
from clipsieve.progress import log
from clipsieve.readers.benchmarks.named import benchmark_shards
from clipsieve.readers.formats import FORMATS
from clipsieve.readers.listing import Found, Listing
from clipsieve.readers.own_tables import is_own_table
from clipsieve.readers.pairs import NO_CAPTION, NOT_FOUND, NOT_TEXT, Pair, Shard
from clipsieve.readers.splits import (
    UNKNOWN,
    SplitFilter,
    has_twin,
    report_left_out,
    split_named,
    split_of,
    split_within,
    splits_of_files,
)
from clipsieve.settings import Settings
from clipsieve.settings.inputs import Source
from clipsieve.store.artifacts import Store

BENCHMARK = "benchmark:"
MOST_TRIED = 100_000  # records, in the search for one that can be read


def open_pool(source: Source, role: str, settings: Settings | None = None) -> list[Shard]:
    """The shards of `source`, after the checks that take no time. Messages call the settings `ROLE.path` and so on."""
    found = find_pool(source, role, settings, Store(settings.workdir) if settings else None)
    for columns in found.columns:
        log.info("%s: %s", role, columns)
    return list(found.shards)


def find_pool(source: Source, role: str, settings: Settings | None = None, store: Store | None = None) -> Found:
    """Without a `store`, nothing is written to the workdir."""
    path = source.path or ""
    if settings and path.startswith(BENCHMARK):
        return Found("benchmark split", benchmark_shards(settings, path.removeprefix(BENCHMARK)))
    files = list_files(path) if path else []
    if not files:
        raise UserError(f"{role}.path {redact(path)} does not exist or is empty; check the path")
    root = fixed_part(path)
    source = _guard_test_split(root, source, role)
    folder, _, name = root.rpartition("/")
    if [file.address for file in files] == [root]:
        root = folder
    else:
        files = [file for file in files if not is_own_table(file)]
        outer = [name] if source.split and split_named(name) == source.split else []  # `val/train/` is then a class
        splits = splits_of_files([file.address.removeprefix(f"{root}/") for file in files], source, outer)
        wanted = SplitFilter(source, role, splits)
        files = [file for file, split in zip(files, splits, strict=True) if wanted.keeps(split)]
        has_data = any(file.suffix not in (".txt", ".md", "") for file in files)
        report_left_out(wanted.left_out, role, root, "files", kept=has_data)
    listing = Listing(root, files, source.model_copy(update={"path": redact(path)}), role, store)
    for known in FORMATS.values():
        if found := known.shards(listing):
            if not found.has_pairs:
                _require_a_pair(found, source, role)
            return found
    if listing.doubts:
        raise UserError(listing.doubts[0])
    suffixes = Counter(file.suffix or "no extension" for file in files).most_common(6)
    raise UserError(
        f"{role}.path {redact(path)} holds no pairs (its files: {', '.join(suffix for suffix, _ in suffixes)}); "
        "point it at .tar shards, a table, a folder of images or a MedMNIST file"
    )


def _guard_test_split(root: str, source: Source, role: str) -> Source:
    """A path that itself names a split asks for that split."""
    folder, _, name = root.rpartition("/")
    named = split_of([name, folder.rpartition("/")[2]] if _is_split_folder(folder) else [name], whole_names=True)
    if named is None and source.split is None:  # one word of a longer name is weaker, so the setting overrules it
        named = _split_within_last(root) or (_split_within_last(folder) if _has_twin(folder) else None)
    is_beside_a_split = named == UNKNOWN and (_is_split_folder(root) or _is_split_folder(folder))
    if named == UNKNOWN and (not is_beside_a_split or re.search("(?<![a-z])val", name.lower())):
        named = None  # whoever names `eval/` that stands alone, or `val_external/`, means to read it
    if source.split == "test" or named in ("test", UNKNOWN):
        if role == "target":
            raise UserError(
                f"target.path {root} is test data, and learning from it spoils its scores; use val or train"
            )
        log.warning("%s: %s is test data, so scores on it will mean nothing", role, root)
    return source.model_copy(update={"split": source.split or (None if named == UNKNOWN else named)})


def _is_split_folder(folder: str) -> bool:
    """People also keep their experiments in folders called `test`, but not beside one called `train`."""
    if not split_of([folder.rpartition("/")[2]], whole_names=True):
        return False
    if is_url(folder) or find_file(f"{folder}/nshards.txt"):
        return True
    return len({split_of([path.name], whole_names=True) for path in Path(folder).parent.iterdir()} - {None}) > 1


def _split_within_last(path: str) -> str | None:
    folder, _, name = path.rpartition("/")
    return split_within(name, _names_in(folder))


def _has_twin(path: str) -> bool:
    folder, _, name = path.rpartition("/")
    return has_twin(name, _names_in(folder))


def _names_in(folder: str) -> Iterator[str]:
    return (path.name for path in Path(folder).glob("*"))


def _require_a_pair(found: Found, source: Source, role: str) -> None:
    reasons: Counter[str] = Counter()
    for shard in found.shards:
        for item in shard.read():
            if isinstance(item, Pair):
                return
            reasons[item.reason] += 1
        if reasons.total() >= MOST_TRIED:
            break
    place = f"{role}.path {redact(source.path or '')}"
    if not reasons:
        raise UserError(f"{place} holds no pairs; check the path")
    ((reason, count),) = reasons.most_common(1)
    column = f", with `{found.image_column}` as the image column" if found.image_column else ""
    advice = {
        NOT_FOUND: f"set {role}.images to the folder that holds them",
        NO_CAPTION: f"set {role}.caption_column, or {role}.templates to make captions from classes",
        NOT_TEXT: f"save the captions as UTF-8, or set {role}.encoding",
    }.get(reason, "mend them")
    raise UserError(f"{place} has no readable pair ({reason}: {count:,}{column}); {advice}")
