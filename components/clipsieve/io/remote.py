"""Files on object stores and web servers. A link's login and query let a reader in, but do not name the file."""

import hashlib
import re
from typing import Any
from urllib.parse import SplitResult, urlsplit

from clipsieve.errors import UserError, redact

BYTES_HASHED_WITH_A_DATE = 2**22


def is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def address_of(path: str) -> str:
    """Without a web link's login and query. In any other path, `@` and `?` are characters like the rest."""
    if not is_web(path):
        return path
    parts = _parts(path)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def signed_like(link: str, address: str) -> str:
    """`address`, which is on the same server as `link`, with that link's login and query."""
    return _parts(link)._replace(path=_parts(address).path).geturl()


def _parts(url: str) -> SplitResult:
    try:
        return urlsplit(url)
    except ValueError:
        raise UserError(f"{redact(url)} is not a valid URL; percent-encode the signs in its login") from None


def filesystem_of(url: str) -> Any:
    import fsspec

    protocol = url.partition("://")[0]
    if re.match("s3://(?!arn:)[^/]*[:@]", url):
        raise UserError(f"{redact(url)} has a login in it; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead")
    options = {"config_kwargs": {"retries": {"total_max_attempts": 1}}} if protocol == "s3" else {}
    try:
        filesystem = fsspec.filesystem(protocol, use_listings_cache=False, **options)
    except (ImportError, ValueError) as error:
        advice = 'install the "s3" extra' if protocol == "s3" else "install fsspec's package for it, or copy the files"
        raise UserError(f"{protocol}:// cannot be read ({error}); {advice}") from None
    filesystem.retries = 1  # three layers of retries would multiply into minutes
    return filesystem


def size_and_version(url: str, info: dict[str, Any]) -> tuple[int, str, int]:
    """The third value is how many bytes must be hashed as well, where the version may outlast the contents."""
    if (size := info.get("size")) is None:
        raise UserError(f"the server gives no size for {redact(url)}; download it first")
    if url.startswith("s3://"):
        return size, info["ETag"], 0
    # Elsewhere a tag need not follow from the contents, and means nothing without its address.
    marks = [info.get(key) for key in ("ETag", "etag", "Last-Modified", "last_modified", "mtime", "blob_id")]
    version = hashlib.sha256(repr([url, marks]).encode()).hexdigest()
    if info.get("ETag") or (any(marks) and not is_web(url)):
        return size, version, 0
    # A web server's date counts whole seconds, and copying tools keep it.
    return size, version, BYTES_HASHED_WITH_A_DATE if any(marks) else size
