"""Downloads one file, picking up where an earlier try stopped. It gets its name only once its checksum is right."""

import hashlib
from http import HTTPStatus
from pathlib import Path

import httpx
from huggingface_hub.utils.sha import git_hash

from clipsieve.errors import ServiceError, UserError
from clipsieve.io.retry import with_retries
from clipsieve.progress import progress


def has_checksum(file: Path, checksum: str) -> bool:
    """`checksum` is ALGORITHM:HEX. `git` is Git's hash of a blob, which the Hub publishes for small files."""
    algorithm, _, expected = checksum.partition(":")
    if algorithm == "git":
        return git_hash(file.read_bytes()) == expected
    with file.open("rb") as stream:
        found = hashlib.file_digest(stream, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return found.hexdigest() == expected


def download(url: str, file: Path, checksum: str | None) -> None:
    partial = file.with_name(f"{file.name}.partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    is_whole = False
    while not is_whole:  # a transfer that got further than any before it earns a fresh set of attempts
        is_whole = with_retries(url, _append, url, partial, partial.stat().st_size)
    if checksum and not has_checksum(partial, checksum):
        partial.unlink()
        raise ServiceError(f"{url} does not have its published checksum {checksum}, so the download was discarded")
    partial.replace(file)


def _append(url: str, partial: Path, furthest: int) -> bool:
    """Whether the file is whole now. Being cut off is an error only if it has not grown beyond `furthest` bytes."""
    start = partial.stat().st_size
    # Ranges count the bytes as sent, so they must come uncompressed.
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
        status = response.status_code
        if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return True  # it was all there already
        if response.is_client_error and status != HTTPStatus.TOO_MANY_REQUESTS:
            raise UserError(
                f"{url} answered HTTP {status}; get the file by hand and save it as {partial.with_suffix('')}"
            )
        response.raise_for_status()
        megabytes = int(response.headers.get("Content-Length", 0)) // 10**6
        mode = "ab" if status == HTTPStatus.PARTIAL_CONTENT else "wb"  # some servers ignore a range
        with partial.open(mode) as stream, progress(partial.stem, megabytes, "MB") as advance:
            try:
                for chunk in response.iter_bytes():
                    before = stream.tell()
                    stream.write(chunk)
                    advance(stream.tell() // 10**6 - before // 10**6)
            except httpx.TransportError:
                if stream.tell() <= furthest:
                    raise
                return False
    return True
