"""Loose files and the members of tar and zip archives, as one type. Nothing is ever unpacked by name."""

import hashlib
import tarfile
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from clipsieve.errors import UserError
from clipsieve.io.files import Digest, File, is_litter, parsing

MAX_HEADER_BYTES = 2**20
REQUESTS_AT_ONCE = 16
MEMBERS_PER_READ = 256


class Member(NamedTuple):
    file: File
    size: int
    inner: str = ""  # its name, if `file` is an archive
    offset: int = 0

    @property
    def path(self) -> str:
        """As if the archive were a folder."""
        return f"{self.file.address}/{self.inner}" if self.inner else self.file.address

    @property
    def name(self) -> str:
        """For people: without a login or a link's signature."""
        return f"{self.file.name}/{self.inner}" if self.inner else self.file.name

    @property
    def is_litter(self) -> bool:
        return any(map(is_litter, self.inner.split("/")))

    @property
    def is_in_stream(self) -> bool:
        """A compressed tar can only be read from its start."""
        return bool(self.inner and self.file.compression)


def loose(file: File) -> Member:
    return Member(file, file.size)


def list_members(files: Iterable[File]) -> Iterator[Member]:
    """The files, with each archive replaced by what it holds."""
    for file in files:
        if file.suffix == ".tar":
            yield from (member for member in walk_tar(file) if not member.is_litter)
        elif file.suffix == ".zip":
            for entry in _zip(file).infolist():
                if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise UserError(
                        f"{file.name} is encrypted, or packed by a method other than deflate; unpack it first"
                    )
                member = Member(file, entry.file_size, entry.filename)
                if not (entry.is_dir() or member.is_litter):
                    yield member
        else:
            yield loose(file)


def walk_tar(file: File, called: File | None = None) -> Iterator[Member]:
    """Messages name `called`, if `file` is a copy of it."""
    members: dict[str, Member] = {}
    mode: Any = "r|" if file.compression else "r:"
    # With `ignore_zeros`, archives that were joined by `cat` are read to the end.
    with parsing(called or file), tarfile.open(None, mode, file.open(), tarinfo=_Header, ignore_zeros=True) as archive:
        end = 0
        for header in archive:
            name, end = header.name.removeprefix("./"), header.offset_data + header.size
            if header.isfile():
                members[header.name] = Member(file, header.size, name, header.offset_data)
                yield members[header.name]
            elif header.islnk() and header.linkname in members:
                yield members[header.linkname]._replace(inner=name)
        if archive.offset < end + tarfile.BLOCKSIZE:
            raise tarfile.ReadError("it ends early")


def read_members(members: Sequence[Member]) -> list[bytes]:
    contents: dict[Member, bytes] = {}
    in_streams = defaultdict(list)
    for member in dict.fromkeys(members):
        if member.is_in_stream:
            in_streams[member.file].append(member)
    for file, wanted in in_streams.items():  # each in one pass
        stream, position, data = file.open(), 0, b""
        with parsing(file):
            for member in sorted(wanted, key=lambda member: member.offset):
                if member.offset >= position:  # else a hard link to the one before
                    for start in range(position, member.offset, 2**22):
                        stream.read(min(2**22, member.offset - start))
                    data, position = stream.read(member.size), member.offset + member.size
                contents[member] = data
    rest = [member for member in dict.fromkeys(members) if member not in contents]
    if any(member.file.is_remote for member in rest):
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
            contents.update(zip(rest, threads.map(_read, rest), strict=True))
    else:
        contents.update(zip(rest, map(_read, rest), strict=True))
    return [contents[member] for member in members]


def stream_members(members: Sequence[Member]) -> Iterator[bytes]:
    """`read_members` for more than fit in memory."""
    for start in range(0, len(members), MEMBERS_PER_READ):
        yield from read_members(members[start : start + MEMBERS_PER_READ])


def members_identity(members: Sequence[Member], digest: Digest) -> str:
    """Follows their contents and their order, and not where they lie."""
    local, others = [], set()
    for member in members:
        if member.inner or member.file.is_remote:
            others.add(member.file)
        else:
            local.append(Path(member.file.path))
    identities = {file: file.identity(digest) for file in others}
    marks = [(identities.get(member.file), member.inner, member.offset) for member in members]
    return hashlib.sha256(ascii([digest(*local) if local else "", marks]).encode()).hexdigest()


class _Header(tarfile.TarInfo):
    """tarfile passes over a cut or garbled header in silence, which would lose pairs."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(f"{error} at byte {archive.offset:,}") from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.size < 0 or (self.size > MAX_HEADER_BYTES and not self.isfile()) or self.issparse():
            raise tarfile.ReadError(f"an oversized or sparse entry at byte {archive.offset:,}")
        return super()._proc_member(archive)  # type: ignore[misc]


@lru_cache(maxsize=16)
def _zip(file: File) -> zipfile.ZipFile:
    """Kept open, since the directory of a million members takes seconds to read."""
    with parsing(file):
        return zipfile.ZipFile(file.open())


def _read(member: Member) -> bytes:
    if member.inner and member.file.suffix == ".zip":
        with parsing(member.file), _zip(member.file).open(member.inner) as stream:
            return stream.read(member.size)
    return member.file.read(member.offset, member.size)
