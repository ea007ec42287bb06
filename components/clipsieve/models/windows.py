"""Reads a caption that passes the token limit as windows that fit, cut between sentences where it can be."""

import re
from collections.abc import Callable

import torch
from torch import Tensor

LONGEST_CAPTION = 10_000  # characters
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
    return [window for half in halves if half for window in split_into_windows(half, fits)] or [""]


def mean_of_windows(encode: Callable[[Tensor], Tensor], window_tokens: Tensor) -> Tensor:
    """Each caption's features: the mean over its windows, weighted by their lengths."""
    lengths_NW, tokens_NWL = window_tokens[..., 0], window_tokens[..., 1:]
    present_NW = lengths_NW > 0
    features = encode(tokens_NWL[present_NW]).float() * (lengths_NW / lengths_NW.sum(1, keepdim=True))[present_NW, None]
    return torch.stack([own.sum(0) for own in features.split(present_NW.sum(1).tolist())])


def _break_near_middle(text: str) -> int:
    middle, reach = len(text) / 2, len(text) * (0.5 - SHORTEST_SHARE)
    places = ([end for found in kind.finditer(text) if abs((end := found.end()) - middle) <= reach] for kind in BREAKS)
    return min(next(filter(None, places)), key=lambda place: abs(place - middle))
