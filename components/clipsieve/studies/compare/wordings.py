"""Finds the captions that word one class differently, such as "an MRI of glioma" and "brain scan: glioma".

A phrase fills a slot if other captions have the same words around another phrase. That holds for a class within a
wording, and for a wording around a class. The images tell which is which: those of one class are more alike than
those of one wording. Classes can share a phrase too, as "lung cancer" and "lung tissue" do, so captions whose images
can be told apart are never joined. Free text has few slots, so its captions stay apart. C: captions; D: width.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.stats import f as f_distribution

LONGEST_CAPTION, LONGEST_PHRASE = 24, 6  # words
LEAST_MARGIN = 0.005  # of cosine
DIRECTIONS = 10  # at least, in which the images of one class vary independently
CHANCE = 0.001  # at most, that true wordings of a class look like different classes

Words = tuple[str, ...]


def classes_of(captions: Sequence[str], mean_image_CD: np.ndarray, images_C: np.ndarray) -> np.ndarray:
    """A number for each of the distinct `captions`, given the mean of its images' unit embeddings, and their count."""
    slots: dict[tuple[Words, Words], dict[int, Words]] = defaultdict(dict)
    for caption, text in enumerate(captions):
        for before, phrase, after in _cuts(tuple(re.findall(r"[\w'-]+", text))):
            slots[before, after][caption] = phrase

    # By phrase and caption: how alike its images are to those of the other phrases in its slot.
    likeness: dict[Words, dict[int, float]] = defaultdict(dict)
    for slot in slots.values():
        if len(slot) > 1:
            for (caption, phrase), value in zip(slot.items(), _likeness(mean_image_CD[list(slot)]), strict=True):
                likeness[phrase][caption] = value

    classes, placed = np.arange(len(captions)), np.zeros(len(captions), bool)
    for by_caption in sorted(likeness.values(), key=len, reverse=True):
        members = list(by_caption)
        if len(members) > 1 and not placed[members].any():
            margins = _likeness(mean_image_CD[members]) - list(by_caption.values())
            # Where the images hardly differ, chance must not join classes, which would hide what there is to learn.
            alike = margins.mean() > max(LEAST_MARGIN, 2 * margins.std(ddof=1) / np.sqrt(len(members)))
            if alike and not _images_differ(mean_image_CD[members], images_C[members]):
                classes[members], placed[members] = members[0], True
    return np.unique(classes, return_inverse=True)[1]


def _cuts(words: Words) -> Iterator[tuple[Words, Words, Words]]:
    if len(words) <= LONGEST_CAPTION:
        for start in range(len(words)):
            for end in range(start + 1, min(start + LONGEST_PHRASE, len(words)) + 1):
                yield words[:start], words[start:end], words[end:]


def _images_differ(means_CD: np.ndarray, images_C: np.ndarray) -> bool:
    """An analysis of variance: whether the captions' means lie further apart than each one's own images explain."""
    freedom_between, freedom_within = len(images_C) - 1, images_C.sum() - len(images_C)
    if not freedom_within:
        return False
    between = images_C @ np.square(means_CD - np.average(means_CD, 0, images_C)).sum(1) / freedom_between
    within = images_C @ (1 - np.square(means_CD).sum(1)) / freedom_within
    return bool(
        between > within * f_distribution.isf(CHANCE, DIRECTIONS * freedom_between, DIRECTIONS * freedom_within)
    )


def _likeness(means_CD: np.ndarray) -> np.ndarray:
    """For each caption, the mean cosine between its images and those of the others."""
    return np.asarray((means_CD * (means_CD.sum(0) - means_CD)).sum(1) / (len(means_CD) - 1))
