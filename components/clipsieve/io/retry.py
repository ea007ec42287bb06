"""The one retry policy, for reading files and for downloads.

A lasting failure leaves as a ServiceError, so an outage is never mistaken for damage or for a missing file.
"""

import re
import time
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from clipsieve.errors import ServiceError, UserError, redact
from clipsieve.progress import log

Result = TypeVar("Result")

ATTEMPTS = 5
FIRST_WAIT_SECONDS = 1.0
LONGEST_WAIT_SECONDS = 900
REFUSALS = 400, 401, 403, 409  # some object stores answer a request without a signature with 400 or 409

ABSENT = FileNotFoundError, NotADirectoryError


class Refused(UserError):
    """The file may not be read."""


def with_retries(path: str, action: Callable[..., Result], *arguments: object) -> Result:
    """Call `action`, which reads `path`, until it works. An error that no wait can mend is raised at once."""

    def pause(error: BaseException | None, backoff: float) -> float:
        if seconds := max(backoff, _retry_after(_http_answer(error)[1])):
            log.info("%s: %s; trying again in %.0f s", redact(path), _describe(error), seconds)
        return seconds

    def wait(attempt: RetryCallState) -> float:
        error = attempt.outcome.exception() if attempt.outcome else None
        return pause(error, wait_exponential(FIRST_WAIT_SECONDS)(attempt))

    try:
        try:
            return action(*arguments)  # outside tenacity, which costs more than most of these calls
        except Exception as error:
            if not _is_transient(error):
                raise
            time.sleep(pause(error, 0))
        stop, retry = stop_after_attempt(ATTEMPTS - 1), retry_if_exception(_is_transient)
        return Retrying(stop=stop, wait=wait, retry=retry, reraise=True)(action, *arguments)
    except Exception as error:
        if _is_refusal(error):
            advice = "check the permissions or the login"
            raise Refused(f"{redact(path)} may not be read ({_describe(error)}); {advice}") from None
        if _is_transient(error):
            raise ServiceError(
                f"{redact(path)} could not be read in {ATTEMPTS} attempts ({_describe(error)})"
            ) from None
        raise


def _is_refusal(error: BaseException) -> bool:
    lacks_login = type(error).__name__ == "NoCredentialsError"  # botocore's, which is an optional package
    return lacks_login or isinstance(error, PermissionError) or _http_answer(error)[0] in REFUSALS


def _is_transient(error: BaseException) -> bool:
    is_absent = isinstance(_true_cause(error), ABSENT) or _http_answer(error)[0] == 404
    is_final = is_absent or _is_refusal(error) or isinstance(error, UserError | ServiceError | MemoryError)
    return isinstance(error, Exception) and not is_final


def _true_cause(error: BaseException | None) -> BaseException | None:
    """fsspec calls every HTTP failure "not found", and the Hub's client a ValueError. Both give the true cause."""
    cause = error.__cause__ if isinstance(error, FileNotFoundError | ValueError) else None
    return cause if type(cause).__module__.startswith(("aiohttp", "huggingface_hub")) else error


def _http_answer(error: BaseException | None) -> tuple[int | None, Mapping[str, str]]:
    """The status and the headers. aiohttp's errors hold them themselves, and httpx's hold a response."""
    cause = _true_cause(error)
    answer = getattr(cause, "response", cause)
    return getattr(answer, "status", getattr(answer, "status_code", None)), getattr(answer, "headers", None) or {}


def _retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a busy server asks us to wait, as a number or as a date. 0 if it does not say."""
    value = headers.get("Retry-After", "").strip()
    if date := parsedate_tz(value):
        seconds = mktime_tz(date) - time.time()
    else:
        seconds = float(value) if re.fullmatch(r"\d+(\.\d+)?", value) else 0
    if seconds > LONGEST_WAIT_SECONDS:
        raise ServiceError(f"the server is busy, and asks for a wait of {seconds / 60:,.0f} minutes")
    return max(0, seconds)


def _describe(error: BaseException | None) -> str:
    status, cause = _http_answer(error)[0], _true_cause(error)
    return f"HTTP {status}" if status else redact(str(cause) or type(cause).__name__)
