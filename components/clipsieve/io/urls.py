"""Web addresses, whose login and query let a reader in but do not say which file is meant."""

from urllib.parse import SplitResult, urlsplit

from clipsieve.errors import UserError, redact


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
