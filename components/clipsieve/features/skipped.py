"""How many pairs may be unreadable. Cached runs ask too, so this imports no torch."""

from collections import Counter
from collections.abc import Mapping

from clipsieve.errors import UserError
from clipsieve.readers.pairs import NOT_DOWNLOADED

REPEAT = "exact repeat of a pair with the same uid"
ALWAYS_TOLERATED = 10  # unreadable pairs; in a small pool a single one is already a large share


def require_readable(role: str, kept: int, reasons: Mapping[str, int], max_unreadable: float) -> None:
    """`reasons` counts the skipped pairs."""
    read = kept + sum(reasons.values())
    unreadable = sum(count for reason, count in reasons.items() if reason not in (REPEAT, NOT_DOWNLOADED))
    if not kept or unreadable > max(ALWAYS_TOLERATED, max_unreadable * read):
        advice = "mend them, or raise embed.max_unreadable" if kept else f"check {role}.path"
        raise UserError(
            f"{unreadable:,} of the {role}'s {read:,} pairs are unreadable ({main_causes(reasons)}); {advice}"
        )


def main_causes(reasons: Mapping[str, int]) -> str:
    return ", ".join(f"{reason}: {count:,}" for reason, count in Counter(reasons).most_common(3))
