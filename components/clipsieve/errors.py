"""Faults that the user can put right."""

import difflib
import re
from collections.abc import Iterable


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
    """Remove the login and the query, which holds a signed link's secret, from every URL in `text`."""
    text = re.sub(r"(?<=://)[^\s'\"]*@", "", text)
    return re.sub(r"(://[^\s?'\"]*)\?[^\s'\"=]*=[^\s'\"]*", r"\1", text)
