"""Pairs whose caption does not fit."""

import math

import numpy as np
import torch

from clipsieve.features.batches import blocks, sample_embeddings, unit_embeddings
from clipsieve.features.stored import Features
from clipsieve.hardware import best_device
from clipsieve.methods.caption_fit import CaptionFit, lowest_good_fit, lowest_usual_fit
from clipsieve.methods.kmeans import fit_centres, nearest_centre

SAMPLE = 16384  # pairs that the fit is learned from
TARGET_SAMPLE = 1024


def find_mismatches(features: Features, target: Features | None) -> np.ndarray:
    """A flag for each row. `features` should be free of duplicates, which would vouch for each other."""
    device, mismatched = best_device(), np.zeros(len(features), bool)
    sample, rest = np.split(features.shuffled(features.seed), [SAMPLE])
    images, texts = lessons = next(unit_embeddings(features, [sample], device))
    if target and len(rest):  # a sample can miss a rare domain, and the target's is the one that must not be lost
        target_images, target_texts = sample_embeddings(target, TARGET_SAMPLE, device)
        lessons = torch.cat([images, target_images]), torch.cat([texts, target_texts])
    fit = CaptionFit(*lessons)
    fits, chance = fit.sample[: len(sample)], fit.chance[:, : len(sample)]
    if (lowest := lowest_good_fit(fits, chance)) == -np.inf:
        return mismatched

    # Domains are clusters of images: 26 in a full sample, so that each has hundreds of pairs to set its limit by.
    centres = fit_centres(images.cpu(), max(1, math.isqrt(len(sample) // 24))).to(device)
    domains = nearest_centre(images, centres)
    usual = [lowest_usual_fit(fits[domains == domain], chance[:, domains == domain]) for domain in range(len(centres))]
    limits = fits.new_tensor(usual).clamp(max=lowest)
    mismatched[sample] = (fits < limits[domains]).cpu().numpy()
    others = blocks(features.as_stored(rest))
    for block, (images, texts) in zip(others, unit_embeddings(features, others, device), strict=True):
        mismatched[block] = (fit(images, texts) < limits[nearest_centre(images, centres)]).cpu().numpy()
    return mismatched
