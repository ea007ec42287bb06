"""How often a held-out image prefers its own caption, and how sure that figure is.

An image faces its own class and `choices − 1` others of the held-out pairs. A class is a caption, with any other
wordings of it. With few classes that is classification, and with free text it is retrieval. The others are not drawn:
the chance of winning a random draw follows from how many beat the right one. Letters: N pairs, C captions, S seeds,
R resamples.
"""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch
from scipy.stats import hypergeom
from torch import Tensor

from clipsieve.evaluation.bootstrap import RESAMPLES
from clipsieve.features.groups import units
from clipsieve.features.stored import Features
from clipsieve.methods.heads import Heads
from clipsieve.studies.compare.wordings import classes_of

MOST_HELD_OUT = 4096


@dataclass(frozen=True)
class HeldOutRetrieval:
    image_ND: Tensor
    captions_CD: Tensor
    class_C: np.ndarray
    answer_N: np.ndarray  # a class
    unit_N: np.ndarray  # its patient's number, or one to itself

    @staticmethod
    def of(pairs: Features, others: Features) -> "HeldOutRetrieval":
        """The rest of the target, `others`, only helps to tell which captions word one class."""
        (rows, image, text, captions), (_, more_images, _, more) = map(_sample, (pairs, others))
        distinct, first, caption_of = np.unique(
            np.array(captions + more, object), return_index=True, return_inverse=True
        )
        embedded = pairs.heads.embed_image(torch.cat([image, more_images])).numpy()
        sums = np.zeros((len(distinct), embedded.shape[1]))
        np.add.at(sums, caption_of, embedded)
        counts = np.bincount(caption_of)
        classes = classes_of(distinct.tolist(), sums / counts[:, None], counts)
        held, answer = np.unique(classes[caption_of[: len(rows)]], return_inverse=True)
        shown = first < len(rows)
        return HeldOutRetrieval(
            image, text[first[shown]], held.searchsorted(classes[shown]), answer, units(pairs.groups[rows])
        )

    @property
    def classes(self) -> int:
        return len(np.unique(self.class_C))

    def identity(self) -> str:
        arrays = self.image_ND.numpy(), self.captions_CD.numpy(), self.class_C, self.answer_N, self.unit_N
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()

    def rivals(self, heads: Heads) -> np.ndarray:
        """For each image, how many wrong classes are not beaten by its own. So a tie or a NaN counts as a miss."""
        cosine_NC = (heads.embed_image(self.image_ND) @ heads.embed_text(self.captions_CD).T).numpy()
        order = np.argsort(self.class_C, kind="stable")
        starts = self.class_C[order].searchsorted(np.arange(self.classes))
        best_wording = np.maximum.reduceat(cosine_NC[:, order], starts, axis=1)
        own_N1 = np.take_along_axis(best_wording, self.answer_N[:, None], 1)
        return np.asarray(self.classes - 1 - (best_wording < own_N1).sum(1))


def _sample(pairs: Features) -> tuple[np.ndarray, Tensor, Tensor, list[str]]:
    rows = pairs.shuffled(pairs.seed)[:MOST_HELD_OUT]
    return rows, *pairs.take(rows), [" ".join(caption.casefold().split()) for caption in pairs.column("caption", rows)]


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
