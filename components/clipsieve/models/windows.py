"""Cuts a caption that passes the token limit into windows that fit, between sentences where it can."""

import re
from collections.abc import Callable

LONGEST_CAPTION = 10_000  # characters; a long radiology report has 3,000
# The places to cut at, best first. Some scripts write no spaces.
BREAKS = [re.compile(pattern) for pattern in (r"[.!?;]\s+|[\n。！？；]", r"[,:]\s+", r"\s+", r"(?s:.)")]
SHORTEST_SHARE = 0.2  # of a text, for either half: "Fig." and "A." end no sentence


def split_into_windows(caption: str, fits: Callable[[str], bool]) -> list[str]:
    """Halves until each part fits, which keeps windows of similar lengths. A caption that fits stays as it is."""
    caption = caption[:LONGEST_CAPTION]
    if len(caption) < 2 or fits(caption):
        return [caption]
    place = _break_near_middle(caption)
    halves = caption[:place].strip(), caption[place:].strip()
    return [window for half in halves if half for window in split_into_windows(half, fits)]


def _break_near_middle(text: str) -> int:
    middle, reach = len(text) / 2, len(text) * (0.5 - SHORTEST_SHARE)
    places = ([end for found in kind.finditer(text) if abs((end := found.end()) - middle) <= reach] for kind in BREAKS)
    return min(next(filter(None, places)), key=lambda place: abs(place - middle))
