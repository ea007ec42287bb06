"""Tells captions that belong to their image from those that fit it no better than a random one.

A model that is weak in a domain gives all of its pairs a low cosine, so a cut on CLIP score removes the very pairs that
are wanted. Here a ridge regression from image to caption embeddings, which starts at the model's own guess and learns
from the pool, predicts each caption. A pair's *fit* is the cosine of prediction and caption. Right captions
still fit less well in some domains than in others, so each domain has a limit of its own.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

TRUST_IN_MODEL = 10.0  # the ridge, in pairs: it pulls the regression towards the identity
RANDOM_CAPTIONS = 8  # that each image of the sample is tried with
CONTRAST = 5  # how much rarer, against chance, a dropped fit must be than the best fits
LEAST_EVIDENCE = 2  # in pairs
SPREADS = 3.0  # how far below a domain's right captions a dropped fit must lie, in their standard deviations
MOST_MISMATCHED = 0.8  # of a domain: beyond this, too little is left to show how its right captions fit
SMALLEST_DOMAIN = 16  # in pairs of the sample


class CaptionFit:
    """Learned from unit embeddings in random order. `sample` has their fits, and `chance` rows of random captions'."""

    def __init__(self, images: Tensor, texts: Tensor) -> None:
        self._means = images.mean(0), texts.mean(0)
        X, Y = self._centred(images, texts)
        prior = TRUST_IN_MODEL * torch.eye(X.shape[1], device=X.device)
        inverse = torch.linalg.inv(X.T @ X + prior)
        self._regression = inverse @ (X.T @ Y + prior)
        # Each pair of the sample is predicted as if it had been left out, or it would vouch for itself.
        leverage = torch.linalg.vecdot(X @ inverse, X)
        predicted = F.normalize(X @ self._regression - leverage[:, None] * Y)
        self.sample = torch.linalg.vecdot(predicted, Y)
        shifts = range(1, max(2, min(RANDOM_CAPTIONS + 1, len(Y))))
        self.chance = torch.stack([torch.linalg.vecdot(predicted, Y.roll(shift, 0)) for shift in shifts])

    def __call__(self, images: Tensor, texts: Tensor) -> Tensor:
        """The fits of pairs outside the sample."""
        X, Y = self._centred(images, texts)
        return torch.linalg.vecdot(F.normalize(X @ self._regression), Y)

    def _centred(self, images: Tensor, texts: Tensor) -> tuple[Tensor, Tensor]:
        return F.normalize(images - self._means[0]), F.normalize(texts - self._means[1])


def lowest_good_fit(fits: Tensor, chance: Tensor) -> float:
    """The fit below which a pair is more likely mismatched than not; −∞ if the pool gives no evidence for one.

    If a share π of the captions is random, the density of `fits` is π times that of `chance` among the worst fits,
    and most pairs are mismatched wherever it is under 2π times. When captions can hardly be told apart, π comes out
    large although they may all be right. The best fits then stand out little, which CONTRAST turns into no cut.
    """
    fits, by_chance, mismatched = _against_chance(fits, chance)
    best = (by_chance >= 0.9).float().mean() / 0.1
    density = torch.minimum(2 * mismatched, best / CONTRAST)
    evidence, dropped = (density * by_chance * len(fits) - torch.arange(len(fits), device=fits.device)).max(0)
    return float(fits[dropped]) if evidence >= LEAST_EVIDENCE else -torch.inf


def lowest_usual_fit(fits: Tensor, chance: Tensor) -> float:
    """The fit that nearly all right captions of one domain reach; ∞ if its pairs are too few to tell.

    Taking the mismatches' share of `chance` out of `fits` leaves the right captions. Their upper half is the one that
    mismatches blur least, so it gives the spread.
    """
    if len(fits) < SMALLEST_DOMAIN:
        return torch.inf
    fits, by_chance, mismatched = _against_chance(fits, chance)
    mismatched = mismatched.clamp(max=MOST_MISMATCHED)
    of_all = torch.arange(1, len(fits) + 1, device=fits.device) / len(fits)
    of_right = (of_all - mismatched * by_chance) / (1 - mismatched)
    median, one_above = (fits[(of_right < share).sum()] for share in (0.5, 0.84))
    return float(median - SPREADS * (one_above - median))


def _against_chance(fits: Tensor, chance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The fits in rising order, the share of `chance` below each, and the share of the pairs that is mismatched."""
    fits, chance = fits.sort().values, chance.flatten().sort().values
    by_chance = torch.searchsorted(chance, fits) / len(chance)
    return fits, by_chance, (by_chance < 0.25).float().mean() / 0.25
