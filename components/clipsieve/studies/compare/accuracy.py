"""How often a held-out image prefers its own caption, and how sure that figure is.

An image faces its own caption and `choices − 1` other distinct captions of the held-out pairs. With few distinct
captions that is classification, and with free text it is retrieval. The other captions are not drawn: the chance of
winning a random draw follows from how many captions beat the right one. Letters: N pairs, C captions, S seeds,
R resamples.
"""

import hashlib
from dataclasses import dataclass

import numpy as np
from scipy.stats import hypergeom
from torch import Tensor

from clipsieve.evaluation.bootstrap import RESAMPLES
from clipsieve.features.groups import units
from clipsieve.features.stored import Features
from clipsieve.methods.heads import Heads

MOST_HELD_OUT = 4096


@dataclass(frozen=True)
class HeldOutRetrieval:
    image_ND: Tensor
    captions_CD: Tensor
    answer_N: np.ndarray
    unit_N: np.ndarray  # its patient's number, or one to itself

    @staticmethod
    def of(pairs: Features, seed: int) -> "HeldOutRetrieval":
        rows = pairs.shuffled(seed)[:MOST_HELD_OUT]
        image, text = pairs.take(rows)
        captions = [" ".join(caption.casefold().split()) for caption in pairs.column("caption", rows)]
        _, first, answer = np.unique(np.array(captions, dtype=object), return_index=True, return_inverse=True)
        return HeldOutRetrieval(image, text[first], answer, units(pairs.groups[rows]))

    def identity(self) -> str:
        arrays = self.image_ND.numpy(), self.captions_CD.numpy(), self.answer_N, self.unit_N
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()

    def rivals(self, heads: Heads) -> np.ndarray:
        """For each image, how many wrong captions are not beaten by its own. So a tie or a NaN counts as a miss."""
        cosine_NC = (heads.embed_image(self.image_ND) @ heads.embed_text(self.captions_CD).T).numpy()
        own_N1 = np.take_along_axis(cosine_NC, self.answer_N[:, None], 1)
        return np.asarray(len(self.captions_CD) - 1 - (cosine_NC < own_N1).sum(1))


def chance_of_winning(rivals: np.ndarray, captions: int, choices: int) -> np.ndarray:
    """The chance that a draw of wrong captions holds none of the rivals."""
    return np.asarray(hypergeom.pmf(0, captions - 1, rivals, min(choices, captions) - 1))


def accuracy_draws(wins_SN: np.ndarray, unit_N: np.ndarray | None = None) -> np.ndarray:
    """Accuracy in points: first as measured, then on each resample of both the patients, or pairs, and the seeds.

    Every caller gets the same resamples, so the difference of two results gives a paired interval.
    """
    chance = np.random.default_rng(0)
    unit_N = np.arange(wins_SN.shape[1]) if unit_N is None else unit_N
    drawn, seeds_RS = (
        chance.multinomial(n, np.full(n, 1 / n), RESAMPLES) / n for n in (unit_N.max() + 1, len(wins_SN))
    )
    pairs_RN = drawn[:, unit_N] / drawn[:, unit_N].sum(1, keepdims=True)
    return 100 * np.concatenate([[wins_SN.mean()], ((pairs_RN @ wins_SN.T) * seeds_RS).sum(1)])
