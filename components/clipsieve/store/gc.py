"""Finds what in a workdir no run refers to any more, and frees it.

A workdir can be any folder, with other people's `artifacts/` or `runs/` in it. So only what provably is ours counts.
"""

import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from clipsieve.errors import UserError
from clipsieve.store.artifacts import MARKER, MARKER_FORMAT, SCRATCH_MARKER, Store, read_record
from clipsieve.store.receipts import RECEIPTS_FOLDER, Receipt, read_receipt

Name = tuple[str, str]  # an artifact's kind and key

KEY = "[0-9a-f]" * 24
DAY = 24 * 3600
# Work that no run refers to yet may be the finished shards or the checkpoint of a run that was interrupted.
DAYS_OF_GRACE = 7
# The registry has its own copy of a model and its results, but only names the data that it was trained on.
BEHIND_A_MODEL = ("select", "synthesize", "version", "publish")


@dataclass(frozen=True)
class Folder:
    path: Path
    size: int
    changed: float


@dataclass
class Sweep:
    freed: list[Folder] = field(default_factory=list)
    recent: list[Folder] = field(default_factory=list)  # unreferenced, but within the days of grace
    used: list[Folder] = field(default_factory=list)
    kept_runs: int = 0
    forgotten: dict[Path, Receipt] = field(default_factory=dict)  # what is left of each receipt


def plan_sweep(store: Store, keep_runs: int | None = None, keep_days: float | None = None) -> Sweep:
    """A run stays if it is among the `keep_runs` last used, or was used in `keep_days`; with neither, all stay."""
    sweep, now = Sweep(), time.time()
    kept: set[Name] = set()
    let_go: set[Name] = set()
    files = (store.workdir / RECEIPTS_FOLDER).glob(f"{KEY}.json")
    for place, file in enumerate(sorted(files, key=lambda file: file.stat().st_mtime, reverse=True)):
        if (receipt := read_receipt(file)) is None:
            raise UserError(f"{file} is damaged, so what its run uses is unknown; remove it to let that go")
        stages = receipt.stages
        is_latest = keep_runs is not None and place < keep_runs
        is_recent = keep_days is not None and now - file.stat().st_mtime < keep_days * DAY
        if is_latest or is_recent or (keep_runs is None and keep_days is None):
            sweep.kept_runs += 1
            kept.update(stages.items())
            continue
        left = {stage: key for stage, key in stages.items() if "publish" in stages and stage in BEHIND_A_MODEL}
        kept.update(left.items())
        let_go.update(stages.items())
        if left != stages or not left:
            sweep.forgotten[file] = receipt.model_copy(update={"stages": left})
    kept, let_go = _with_parts(store, kept), _with_parts(store, let_go)

    grace = (DAYS_OF_GRACE if keep_days is None else keep_days) * DAY
    for area in ("artifacts", "partial"):
        for path in filter(_is_ours, sorted((store.workdir / area).glob(f"*/{KEY}/"))):
            folder, name = _measure(path), (path.parent.name, path.name)
            if area == "artifacts" and (name in kept or name[0] == "base_model"):  # a download stays
                sweep.used.append(folder)
            elif (area == "artifacts" and name in let_go) or now - folder.changed >= grace:
                sweep.freed.append(folder)
            else:
                sweep.recent.append(folder)
    return sweep


def carry_out(sweep: Sweep) -> None:
    """Safe to interrupt: an artifact that lacks a file counts as absent, and its marker goes last."""
    for folder in sweep.freed:
        for entry in sorted(folder.path.iterdir(), key=lambda entry: entry.name in (MARKER, SCRATCH_MARKER)):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        folder.path.rmdir()
    for file, receipt in sweep.forgotten.items():  # last, since on a full disk only now is there room to write
        if receipt.stages:
            used = file.stat().st_mtime
            receipt.save(file)
            os.utime(file, (used, used))
        else:
            file.unlink()


def _is_ours(folder: Path) -> bool:
    """Unfinished work bears our mark. An artifact's marker must list every file: someone may have saved more there."""
    if folder.is_symlink():
        return False
    if folder.parents[1].name == "partial":
        return (folder / SCRATCH_MARKER).is_file()
    marker = read_record(folder / MARKER, MARKER_FORMAT)
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_symlink() or path.is_file()}
    return marker.keys() >= {"format", "files", "parts", "summary"} and files <= {MARKER, *marker["files"]}


def _with_parts(store: Store, names: Iterable[Name]) -> set[Name]:
    """By the markers alone: the parts of a damaged artifact are what its repair will reuse."""
    found: set[Name] = set()
    waiting = list(names)
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += map(tuple, read_record(store.path(*name) / MARKER, MARKER_FORMAT).get("parts", []))
    return found


def _measure(folder: Path) -> Folder:
    size, times = 0, []
    for parent, _, names in os.walk(folder):
        for name in (".", *names):
            with suppress(FileNotFoundError):  # a running job has just moved it
                state = Path(parent, name).lstat()
                size += state.st_size if name != "." and state.st_nlink == 1 else 0  # a link frees nothing
                times.append(state.st_mtime)
    return Folder(folder, size, max(times, default=time.time()))
