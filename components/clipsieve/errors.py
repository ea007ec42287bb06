"""Faults that the user can put right."""

import difflib
import re
from collections.abc import Iterable
from urllib.parse import urlsplit

# Without this query, MLflow's pages open on the view for language models, which shows no runs. It is no secret.
MLFLOW_VIEW = "?workflowType=machine_learning"

REFUSED = 3  # the exit status of a promotion that does not pass

_AFTER_SCHEME = re.compile(r"(?<=://)(?:(?!://)\S)+")
# Outside the web, a `?` without a `key=` is a glob's. Signs at the very end belong to the sentence around the URL.
_QUERY = re.compile(r"""(https?://[^\s?#]*(?=\?)|://[^\n?]*?(?=[?#][^\s=/]*=))\S+?(?=['"`)\]>,;:.]*(?:\s|$))""")


class UserError(Exception):
    """Wrong input or settings. The message names the cause and the fix; the command line exits with status 2."""


class ServiceError(Exception):
    """A server, disk or network failed. Finished work is kept and a rerun may pass; the exit status is 1."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The second half of a message about a name that does not exist."""
    known = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), known, n=1)
    return f"did you mean {known[nearest[0]]}?" if nearest else f"choose from {', '.join(known.values())}"


def redact(text: str) -> str:
    """`text` without the login and the query, which holds a signed link's secret, of any URL. For display only."""
    return _QUERY.sub(_without_query, _AFTER_SCHEME.sub(_without_login, text))


def _without_query(url: re.Match[str]) -> str:
    return url[0] if url[0] == url[1] + MLFLOW_VIEW else url[1]


def _without_login(url: re.Match[str]) -> str:
    rest = url[0]
    while "@" in rest and _starts_with_login(rest):
        rest = rest.partition("@")[2]
    return rest


def _starts_with_login(rest: str) -> bool:
    try:
        parts = urlsplit(f"//{rest}")
        return parts.username is not None or (parts.port is None and parts.netloc.endswith(":"))
    except ValueError:  # a password with a bare `/`, `?` or `#` looks like a bad port
        return not re.search(r"/.*\?.*=", rest.partition("@")[0])
