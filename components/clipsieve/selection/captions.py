"""Pairs whose caption does not fit."""

import numpy as np

from clipsieve.data.batches import blocks, unit_embeddings
from clipsieve.data.features import Features
from clipsieve.hardware import best_device
from clipsieve.methods.caption_fit import CaptionFit, lowest_good_fit

SAMPLE = 16384  # pairs that the fit is learned from


def find_mismatches(features: Features) -> np.ndarray:
    """A flag for each row. `features` should be free of duplicates, which would vouch for each other."""
    device = best_device()
    sample, rest = np.split(features.shuffled(features.job.settings.seed), [SAMPLE])
    fit = CaptionFit(*next(unit_embeddings(features, [sample], device)))
    lowest = lowest_good_fit(fit.sample, fit.chance)
    mismatched = np.zeros(len(features), bool)
    mismatched[sample] = (fit.sample < lowest).cpu().numpy()
    others = blocks(features.as_stored(rest)) if lowest > -np.inf else []
    for block, pairs in zip(others, unit_embeddings(features, others, device), strict=True):
        mismatched[block] = (fit(*pairs) < lowest).cpu().numpy()
    return mismatched
