"""Keeps validation pairs apart from training pairs.

Two pairs overlap if they share a patient, a uid or an image, however that is encoded or captioned.
"""

from collections.abc import Iterable

import numpy as np

from clipsieve.features.copies import find_copies, images_and_texts
from clipsieve.features.groups import group_matches, units
from clipsieve.features.stored import Features
from clipsieve.methods.copies import NO_MATCH
from clipsieve.methods.lookup import NOWHERE, first_places

LARGEST_GROUP_SHARE = 0.5


def overlaps(many: Features, few: Features) -> np.ndarray:
    """For each row of `many`, a row of `few` that it overlaps, or NO_MATCH. Only `few` is held in memory."""
    if not (len(many) and len(few)):
        return np.full(len(many), NO_MATCH)
    images, _ = next(images_and_texts(few, [np.arange(len(few))], few.has_images))
    matches = find_copies(many, images)
    namesakes = first_places(many.hashes, few.hashes)
    matches = np.where((matches == NO_MATCH) & (namesakes != NOWHERE), namesakes, matches)
    rows, of_their_group = group_matches(many.groups, few.groups)
    matches[rows] = of_their_group
    return matches


def unseen_rows(features: Features, rows: np.ndarray, trained_on: Iterable[Features]) -> np.ndarray:
    """Those of `rows`, in their order, that overlap no pair of `trained_on`."""
    candidates, seen = features.only(rows), np.zeros(len(rows), bool)
    for trained in trained_on:
        found, witnesses = np.unique(overlaps(trained, candidates), return_index=True)
        seen[found[found != NO_MATCH]] = True
        seen[group_matches(candidates.groups, trained.groups)[0]] = True
        # A pair names only one candidate, but others may have the same image.
        seen |= overlaps(candidates, trained.only(witnesses[found != NO_MATCH])) != NO_MATCH
    return rows[np.isin(rows, np.sort(rows)[~seen])]


def with_their_repeats(features: Features, rows: np.ndarray) -> np.ndarray:
    """Up to as many rows as `rows`: the first of them, each with its patient's and all that repeat its image.

    Repeats of a validation image cannot be trained on. With five captions an image, holding out a random fifth of the
    pairs would cost two thirds of them. For the same reason a patient who has most of the pairs stays in training.
    """
    count, patients = len(rows), units(features.groups)
    rows = rows[np.bincount(patients)[patients[rows]] <= max(count, LARGEST_GROUP_SHARE * len(features))]
    matches = overlaps(features, features.only(rows))
    overlapping = np.flatnonzero(matches != NO_MATCH)
    turns = np.argsort(rows)[matches[overlapping]]  # where in `rows` each match stands
    chosen = overlapping[np.argsort(turns, kind="stable")[:count]]
    return chosen if 2 * len(chosen) >= count else chosen[:0]
