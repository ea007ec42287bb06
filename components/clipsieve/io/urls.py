"""Web addresses, whose login and query let a reader in but do not say which file is meant."""

import re
import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from urllib.parse import SplitResult, urlsplit

from clipsieve.errors import ServiceError, UserError, redact

LONGEST_WAIT_SECONDS = 900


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


def retry_after(headers: Mapping[str, str] | None) -> float:
    """The seconds that a busy server asks us to wait, as a number or as a date. 0 if it does not say."""
    value = (headers or {}).get("Retry-After", "").strip()
    date = parsedate_tz(value)
    seconds = float(value) if re.fullmatch(r"\d+(\.\d+)?", value) else mktime_tz(date) - time.time() if date else 0
    if seconds > LONGEST_WAIT_SECONDS:
        raise ServiceError(f"the server is busy, and asks for a wait of {seconds / 60:,.0f} minutes")
    return max(0, seconds)


def _parts(url: str) -> SplitResult:
    try:
        return urlsplit(url)
    except ValueError:
        raise UserError(f"{redact(url)} is not a valid URL; percent-encode the signs in its login") from None
