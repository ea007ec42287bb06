"""Settings and summaries, flattened and made fit to leave the machine."""

from collections.abc import Iterator, Mapping
from typing import Any

from clipsieve.errors import redact
from clipsieve.settings import Settings
from clipsieve.settings.load import flatten


def public_settings(settings: Settings) -> dict[str, Any]:
    """Every setting by dotted key, without the logins that its URLs hold."""
    return {key: redacted(value) for key, value in flatten(settings.model_dump(mode="json")).items()}


def redacted(value: object) -> object:
    if isinstance(value, dict):
        return {key: redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redacted(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def numbers_in(summary: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, float]]:
    """Each number at any depth, named by its path."""
    for name, value in summary.items():
        if isinstance(value, Mapping):
            yield from numbers_in(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            yield f"{prefix}{name}", value
