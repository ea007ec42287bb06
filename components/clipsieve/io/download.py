"""Downloads one file, picking up where an earlier try stopped. It gets its name only once its checksum is right."""

import hashlib
import time
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path

import httpx

from clipsieve.errors import ServiceError, UserError
from clipsieve.io.urls import retry_after
from clipsieve.progress import log, progress

FRUITLESS_TRIES = 4  # in a row; a try that adds bytes does not count
FIRST_PAUSE_SECONDS = 1.0


def has_checksum(file: Path, checksum: str) -> bool:
    """`checksum` is ALGORITHM:HEX. `git` is Git's hash of a blob, which the Hub publishes for small files."""
    algorithm, _, expected = checksum.partition(":")
    name, prefix = ("sha1", f"blob {file.stat().st_size}\0") if algorithm == "git" else (algorithm, "")
    with file.open("rb") as stream:
        found = hashlib.file_digest(stream, lambda: hashlib.new(name, prefix.encode(), usedforsecurity=False))
    return found.hexdigest() == expected


def download(url: str, file: Path, checksum: str | None, headers: Mapping[str, str] | None = None) -> None:
    partial = file.with_name(f"{file.name}.partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    failures, furthest = 0, partial.stat().st_size
    while True:
        try:
            _append_the_rest(url, partial, headers or {})
            break
        except httpx.HTTPError as error:
            cause = f"HTTP {error.response.status_code}" if isinstance(error, httpx.HTTPStatusError) else repr(error)
            failures = 0 if partial.stat().st_size > furthest else failures + 1
            furthest = max(furthest, partial.stat().st_size)
            if failures >= FRUITLESS_TRIES:
                raise ServiceError(f"{url} could not be downloaded ({cause})") from None
            asked = retry_after(error.response.headers) if isinstance(error, httpx.HTTPStatusError) else 0
            seconds = max(FIRST_PAUSE_SECONDS * 2**failures, asked)
            log.info("%s: %s; trying again in %.0f s", file.name, cause, seconds)
            time.sleep(seconds)
    if checksum and not has_checksum(partial, checksum):
        partial.unlink()
        raise ServiceError(f"{url} does not have its published checksum {checksum}, so the download was discarded")
    partial.replace(file)


def _append_the_rest(url: str, partial: Path, headers: Mapping[str, str]) -> None:
    start = partial.stat().st_size
    # Ranges count the bytes as sent, so they must come uncompressed. httpx sends no token on to another host.
    headers = {**headers, "Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
        status = response.status_code
        if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # it was all there already
        if response.is_client_error and status != HTTPStatus.TOO_MANY_REQUESTS:
            login = "log in (for Hugging Face, set HF_TOKEN), or " if status in (401, 403) else ""
            raise UserError(
                f"{url} answered HTTP {status}; {login}get the file by hand and save it as {partial.with_suffix('')}"
            )
        response.raise_for_status()
        megabytes = int(response.headers.get("Content-Length", 0)) // 10**6
        mode = "ab" if status == HTTPStatus.PARTIAL_CONTENT else "wb"  # some servers ignore a range
        with partial.open(mode) as stream, progress(partial.stem, megabytes, "MB") as advance:
            for chunk in response.iter_bytes():
                before = stream.tell()
                advance((before + stream.write(chunk)) // 10**6 - before // 10**6)
