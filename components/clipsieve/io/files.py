"""Local and remote files behind one type.

Every read is retried, and a lasting failure leaves as a ServiceError. So whatever a parser raises is about contents.
"""

import glob
import hashlib
import io
import os
import re
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any, NamedTuple, Protocol, cast

from braceexpand import braceexpand

from clipsieve.errors import ServiceError, UserError, redact
from clipsieve.io.remote import address_of, filesystem_of, is_web, signed_like, size_and_version
from clipsieve.io.retry import ABSENT, Refused, with_retries

BYTES_PER_COPY = 2**26
COMPRESSIONS = {".gz": "gzip", ".tgz": "gzip", ".zst": "zstd", ".bz2": "bz2"}


class Digest(Protocol):
    def __call__(self, *files: Path) -> str:
        """A hash of the contents of local files."""


class File(NamedTuple):
    """A file as it was when it was listed."""

    path: str  # absolute, or a URL
    size: int
    version: str
    bytes_to_hash: int = 0  # of a remote file whose `version` may stay the same when it is replaced

    @property
    def address(self) -> str:
        """What its folder, its suffix and its neighbours' addresses are taken from."""
        return address_of(self.path)

    @property
    def name(self) -> str:
        """For messages only: without a login or a link's signature."""
        return redact(self.path) if self.is_remote else self.path

    @property
    def is_remote(self) -> bool:
        return is_url(self.path)

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(suffix_of(self.address))

    @property
    def suffix(self) -> str:
        """Of what it holds: `.tar` for `a.tar.gz`."""
        name = re.sub(r"\.tgz$", ".tar.gz", self.address.lower())
        return suffix_of(name.rpartition(".")[0] if self.compression else name)

    def identity(self, digest: Digest) -> str:
        if not self.is_remote:
            return digest(Path(self.path))
        # Hashing a remote pool would download it twice, so the server's word for its version is taken if it has one.
        content = _remote_hash(self, cast(Hashable, digest)) if self.bytes_to_hash else ""
        return f"{self.size} {self.version}{content}"

    def read(self, start: int, size: int) -> bytes:
        size = min(size, self.size - start)
        if size <= 0:
            return b""
        try:
            return with_retries(self.path, self._read_exactly, start, size)
        except ABSENT:
            raise _changed(self) from None

    def open(self) -> IO[bytes]:
        """Its contents, inflated. The stream of a compressed file cannot seek."""
        stream = io.BufferedReader(_Stream(self), 2**20 if self.is_remote else 2**14)
        if self.compression is None:
            return stream
        import pyarrow as pa

        return io.BufferedReader(pa.CompressedInputStream(stream, self.compression))

    def beside(self, suffix: str) -> str:
        """The address of the file with the same name and another suffix."""
        return re.sub(r"\.[^./]*$", suffix, self.address)

    def neighbour(self, address: str) -> "File | None":
        """Another file on its disk or server. If that is not public, this one's login and signature may open it."""
        if not is_web(self.path):
            return find_file(address)
        for link in dict.fromkeys((address, signed_like(self.path, address))):
            with suppress(Refused):
                if found := find_file(link):
                    return found
        return None

    def _read_exactly(self, start: int, size: int) -> bytes:
        if self.is_remote:
            data = filesystem_of(self.path).cat_file(self.path, start=start, end=start + size)
            if len(data) == self.size:  # the server ignores ranges
                data = data[start : start + size]
        else:
            with open(self.path, "rb") as stream:  # noqa: PTH123  (a Path costs more than a small read)
                if _local(self.path, os.fstat(stream.fileno())) != self:
                    raise _changed(self)
                stream.seek(start)
                data = stream.read(size)
        if len(data) != size:
            raise OSError(f"{len(data):,} bytes came in place of {size:,}")
        return data


def is_url(path: str) -> bool:
    return re.match(r"[a-z][a-z0-9+]+://", path) is not None


def suffix_of(path: str) -> str:
    _, dot, ending = path.rpartition("/")[2].rpartition(".")
    return f".{ending.lower()}" if dot else ""


def is_litter(name: str) -> bool:
    """What operating systems and editors leave among the data."""
    return (name.startswith((".", "~$")) and name not in (".", "..")) or name in ("__MACOSX", "Thumbs.db")


def absolute(path: str) -> str:
    path = path.removeprefix("file://")
    if is_url(path):
        return path if is_web(path) and "?" in path else path.rstrip("/")  # a signature may end in a slash
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111


def find_file(path: str) -> File | None:
    """None unless it is a regular file: a device or a pipe would never end."""
    try:
        if is_url(path):
            info = with_retries(path, filesystem_of(path).info, path)
            return File(path, *size_and_version(path, info)) if info["type"] == "file" else None
        status = with_retries(path, os.stat, path)
    except ABSENT:
        return None
    return _local(path, status) if stat.S_ISREG(status.st_mode) else None


def locate(path: str | Path) -> File:
    if file := find_file(absolute(str(path))):
        return file
    raise UserError(f"there is no file {redact(str(path))}; check the path")


def list_files(pattern: str) -> list[File]:
    """The files that a path, a glob or a range such as `{000..127}.tar` names, with all that is in its folders."""
    pattern = absolute(pattern)
    is_range = re.search(r"\{[^{}]*(,|\.\.)[^{}]*\}", pattern) and not os.path.lexists(pattern)
    found: dict[str, File] = {}
    for part in braceexpand(pattern, escape=False) if is_range else [pattern]:
        files = _list_remote(part) if is_url(part) else _list_local(part)
        if is_range and not files:
            raise UserError(f"{redact(part)} does not exist; restore it, or correct the range")
        found |= {file.path: file for file in files}
    return sorted(found.values())


def fixed_part(pattern: str) -> str:
    """The file or folder that `pattern` names; of a glob or a range, the folder in which it starts."""
    pattern = absolute(pattern)
    if os.path.lexists(pattern):
        return pattern
    return re.sub(r"/[^/]*[*?\[{].*", "", address_of(pattern))


@contextmanager
def local_copy(file: File) -> Iterator[File]:
    """A plain local file with the same contents, so that one pass over a remote or compressed file is enough."""
    if not (file.is_remote or file.compression):
        yield file
        return
    with NamedTemporaryFile(prefix="clipsieve-", suffix=file.suffix) as copy:
        with parsing(file):
            shutil.copyfileobj(file.open(), copy, BYTES_PER_COPY)
        copy.flush()
        if find_file(file.path) != file:
            raise _changed(file)
        yield locate(copy.name)


@contextmanager
def parsing(file: File) -> Iterator[None]:
    """Turn a parser's complaint into a message."""
    try:
        yield
    except (OSError, EOFError, ValueError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        if getattr(error, "errno", None):  # from the system, such as a full disk; Arrow's own OSErrors have none
            raise
        raise UserError(
            f"{file.name} is damaged, or is no {file.suffix} file ({error}); fetch it again, or remove it"
        ) from None


class _Stream(io.RawIOBase):
    """Holds no descriptor, so it needs no closing and survives a fork."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._file.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _changed(file: File) -> ServiceError:
    return ServiceError(f"{file.name} was changed or removed while it was being read")


def _local(path: str, status: os.stat_result) -> File:
    return File(path, status.st_size, str(status.st_mtime_ns))


def _list_local(pattern: str) -> list[File]:
    def walk(path: str, above: frozenset[str]) -> Iterator[File]:
        if file := find_file(path):
            yield file
        elif os.path.isdir(path) and (real := os.path.realpath(path)) not in above:  # noqa: PTH112
            names = set(with_retries(path, os.listdir, path))
            if above and "artifacts" in names and names & {"locks", "partial", "digests"}:
                return  # a workdir inside the pool
            for name in names - ({"log", "artifact.json"} if "artifact.json" in names else {"lost+found"}):
                if not is_litter(name):
                    yield from walk(f"{path}/{name}", above | {real})
        elif not os.path.exists(path):  # noqa: PTH110
            raise UserError(f"{path} is a link to nothing; restore what it points to, or remove it")

    matches = [pattern] if os.path.lexists(pattern) else glob.glob(pattern, recursive=True)  # noqa: PTH207
    return [file for match in matches for file in walk(match.rstrip("/"), frozenset())]


@lru_cache(maxsize=64)
def _remote_hash(file: File, _job: Hashable) -> str:
    """Read once for all the shards that a job cuts from the file. `_job` is a key that the next job lacks."""
    hasher = hashlib.sha256()
    for start in range(0, file.bytes_to_hash, BYTES_PER_COPY):
        hasher.update(file.read(start, min(BYTES_PER_COPY, file.bytes_to_hash - start)))
    return hasher.hexdigest()


def _list_remote(url: str) -> list[File]:
    if not glob.has_magic(address_of(url)) and (file := find_file(url)):
        return [file]
    if is_web(url):  # a web server lists nothing
        return []
    filesystem, root, is_glob = filesystem_of(url), fixed_part(url), glob.has_magic(url)
    search = partial(filesystem.glob if is_glob else filesystem.find, detail=True)
    found: dict[str, dict[str, Any]] = {}
    for pattern in [url, f"{url}/**"] if is_glob and not url.endswith("**") else [url]:  # a glob may match folders
        with suppress(*ABSENT):
            found |= with_retries(url, search, pattern)
    files = []
    for path, info in found.items():
        address = filesystem.unstrip_protocol(path)
        is_file = info["type"] == "file" and not path.endswith("/")
        if is_file and not any(map(is_litter, address.removeprefix(root).split("/"))):
            files.append(File(address, *size_and_version(address, info)))
    return files
