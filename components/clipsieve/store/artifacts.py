"""The artifact store: folders named by a hash of all that went into them, written whole and then marked done.

WORKDIR/artifacts/KIND/KEY/     a finished artifact; `artifact.json` in it lists its files
WORKDIR/partial/KIND/KEY/       work in progress, which no reader looks at
WORKDIR/digests/                remembered hashes of input files
"""

import errno
import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from clipsieve.errors import ServiceError, UserError

MARKER = "artifact.json"
MARKER_FORMAT = 1
SCRATCH_MARKER = ".clipsieve"  # tells `gc` that the folder is ours

Summary = dict[str, Any]


@dataclass(frozen=True)
class Artifact:
    kind: str
    key: str
    path: Path
    summary: Summary
    parts: tuple[tuple[str, str], ...]  # kind and key of the artifacts that it refers to
    content: str  # the same for two artifacts that hold the same, whatever their keys

    def is_intact(self) -> bool:
        """Reads every file again. `Store.find` does that only once a file has been touched."""
        marker = json.loads((self.path / MARKER).read_bytes())
        return all(_sha256(self.path / name) == digest for name, digest in marker.get("sha256", {}).items())


def key_of(*ingredients: object) -> str:
    return hashlib.sha256(json.dumps(ingredients, sort_keys=True, default=str).encode()).hexdigest()[:24]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which then replaces `path`. No reader ever sees half of it, not even after a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        yield draft
        _sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    _sync(path.parent)


def write_whole(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def read_record(file: Path | str, newest_format: int) -> dict[str, Any]:
    """A JSON object of ours, with its `format`. Empty if the file is missing, damaged or someone else's."""
    try:
        with open(file, "rb", buffering=0) as stream:  # noqa: PTH123
            record = json.load(stream)
    except (FileNotFoundError, ValueError):
        return {}
    if not (isinstance(record, dict) and isinstance(record.get("format"), int)):
        return {}
    if record["format"] > newest_format:
        raise UserError(f"{file} was written by a newer clipsieve; upgrade to use it")
    return record


class Store:
    def __init__(self, workdir: Path) -> None:
        self.workdir = workdir.expanduser().resolve()
        self._being_made: list[set[tuple[str, str]]] = []

    def path(self, kind: str, key: str) -> Path:
        return self.workdir.joinpath("artifacts", kind, key)

    def scratch(self, kind: str, key: str) -> Path:
        """A folder that outlives a kill and is removed once the artifact is done: the place for checkpoints."""
        return self.workdir / "partial" / kind / key

    def lock(self, kind: str, key: str) -> FileLock:
        return FileLock(self.workdir / "locks" / f"{kind}-{key}")

    def find(self, kind: str, key: str) -> Artifact | None:
        """The artifact, if it and all its parts are there and whole."""
        marker = self._whole_marker(kind, key)
        return _artifact(kind, key, self.path(kind, key), marker) if marker else None

    def _whole_marker(self, kind: str, key: str) -> dict[str, Any]:
        """Empty unless it is whole. A cached run asks this of every shard, and a Path would cost more than a look."""
        folder = f"{self.workdir}/artifacts/{kind}/{key}"
        if not (marker := read_record(f"{folder}/{MARKER}", MARKER_FORMAT)):
            return {}
        try:
            for name, size in marker["files"].items():
                status = os.stat(file := f"{folder}/{name}")  # noqa: PTH116
                # Only a file that was touched since, as by a copy of the workdir, is read. Checksums are optional.
                touched = "sha256" in marker and status.st_ctime_ns > marker["sealed_ns"]
                if status.st_size != size or (touched and self.digest(Path(file)) != marker["sha256"][name]):
                    return {}
        except FileNotFoundError:
            return {}
        return marker if all(self._whole_marker(*part) for part in marker["parts"]) else {}

    def make(
        self,
        kind: str,
        key: str,
        write: Callable[[Path], Summary | None],
        holds: Callable[[Artifact], bool] = lambda artifact: True,
    ) -> Artifact:
        """Find an artifact that `holds`, or have `write` fill an empty folder. What `write` makes becomes its parts."""
        artifact = self.find(kind, key)
        if not (artifact and holds(artifact)):
            with self.lock(kind, key):  # a concurrent run waits here, then finds the work done
                artifact = self.find(kind, key)
                if not (artifact and holds(artifact)):
                    artifact = self._write(kind, key, write)
        if self._being_made:
            self._being_made[-1].add((kind, key))
        return artifact

    def _write(self, kind: str, key: str, write: Callable[[Path], Summary | None]) -> Artifact:
        draft, path = self.scratch(kind, key) / "draft", self.path(kind, key)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        (draft.parent / SCRATCH_MARKER).touch()
        self._being_made.append(set())
        try:
            summary = write(draft) or {}
        except Exception as error:
            if not _is_out_of_space(error):
                raise
            shutil.rmtree(draft, ignore_errors=True)
            advice = "free some, as with `clipsieve gc`"
            raise ServiceError(f"there is no space left for {self.workdir}; {advice}") from None
        finally:
            parts = tuple(sorted(self._being_made.pop()))
        _seal(draft, parts, summary)
        shutil.rmtree(path, ignore_errors=True)  # a damaged copy
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.rename(path)
        _sync(path.parent)
        shutil.rmtree(draft.parent)
        # From the marker, so that its content is the same to this process as to one that finds it later.
        return _artifact(kind, key, path, read_record(path / MARKER, MARKER_FORMAT))

    def digest(self, *files: Path) -> str:
        """SHA-256 of a file, or of several files' digests. They are read again only when a size or a time changes."""
        stats = [file.stat() for file in files]
        states = [
            (file.absolute(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            for file, stat in zip(files, stats, strict=True)
        ]
        memo = self.workdir / "digests" / key_of(states)
        if memo.is_file() and len(remembered := memo.read_text()) == 64:
            return remembered
        # File times are coarse, so a file that was just written could change again without their moving.
        settled = all(time.time() - stat.st_ctime > 2 for stat in stats)
        digests = [_sha256(file) for file in files]
        digest = digests[0] if len(files) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
        if settled:
            write_whole(memo, digest)
        return digest


def _artifact(kind: str, key: str, path: Path, marker: dict[str, Any]) -> Artifact:
    parts = tuple((part_kind, part_key) for part_kind, part_key in marker["parts"])
    content = key_of(marker.get("sha256", key), marker["summary"])  # older markers have no checksums
    return Artifact(kind, key, path, marker["summary"], parts, content)


def _is_out_of_space(error: BaseException | None) -> bool:
    """safetensors and torch report it in exceptions of their own."""
    causes = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    return error is not None and (any(cause in str(error) for cause in causes) or _is_out_of_space(error.__context__))


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _seal(draft: Path, parts: tuple[tuple[str, str], ...], summary: Summary) -> None:
    """Write the marker, after all that it lists is on disk: a power cut must not leave it on empty files."""
    files, usual_mode = {}, draft.stat().st_mode & 0o666
    for path in sorted(draft.rglob("*")):
        if path.is_file():
            files[path.relative_to(draft).as_posix()] = path
            if path.stat().st_mode & 0o666 != usual_mode:  # safetensors ignores the umask, and locks colleagues out
                path.chmod(usual_mode)
        _sync(path)
    marker = {
        "format": MARKER_FORMAT,
        "files": {name: file.stat().st_size for name, file in files.items()},
        "sha256": {name: _sha256(file) for name, file in files.items()},
        "sealed_ns": max((file.stat().st_ctime_ns for file in files.values()), default=0),
        "parts": parts,
        "summary": summary,
    }
    write_whole(draft / MARKER, json.dumps(marker, indent=1))


def _sync(file_or_folder: Path) -> None:
    descriptor = os.open(file_or_folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
