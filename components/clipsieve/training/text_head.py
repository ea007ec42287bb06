"""The scope `heads`: the text head learns, held by anchors. The image tower stays as it is, head and all."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from clipsieve.features.stored import ROWS_PER_GATHER
from clipsieve.hardware import best_device
from clipsieve.methods.heads import Heads
from clipsieve.training.anchors import Anchors, penalty_for
from clipsieve.training.heads import Rows, gathered_features, stored_towers
from clipsieve.training.learner import Batch, Learner, gradient_of
from clipsieve.training.recipe import Recipe

if TYPE_CHECKING:
    from clipsieve.training.phase import Phase

# A head soon learns by heart captions that stand once each. Against that, the logit scale is lowered, and each caption
# is shaken towards a random phrase and in a random direction. Captions that repeat need little of either.
LOWEST_SCALE = 60.0
PHRASE_NOISE, RANDOM_NOISE = 0.4, 0.55
LEAST_NOISE = 0.3  # as a share of these


class AnchoredLearner(Learner):
    """On unit embeddings, from heads that are identities."""

    lowers_scale = True

    def __init__(
        self, image: Rows, text: Rows, weights: Tensor, anchors: Anchors, scale: float, bias: float | None
    ) -> None:
        device = best_device()
        towers, caption_ids = stored_towers(image, text, device)
        distinct_share = len(np.unique(caption_ids[: len(weights)])) / len(weights)
        heads = Heads.identity(image.shape[1], scale - distinct_share * max(0, scale - LOWEST_SCALE)).to(device)
        super().__init__(heads, towers, caption_ids, weights, frozen=("image", "log_scale"), bias=bias)
        self._noise = LEAST_NOISE + distinct_share * (1 - LEAST_NOISE)
        sample = np.linspace(0, len(weights) - 1, min(len(weights), ROWS_PER_GATHER)).astype(int)
        self._penalty = penalty_for(anchors, torch.from_numpy(image[sample]), device)
        self._start, self._wordings = heads.text, anchors.phrases_ND - anchors.phrases_ND.mean(0)

    def backward(self, batch: Batch, recipe: Recipe) -> Tensor:
        generator = torch.Generator().manual_seed(batch.seed)
        shaken = [self._shaken(captions, generator) for captions in batch.captions]
        loss = super().backward(replace(batch, captions=shaken), recipe)
        gradient_of(self.heads.text).add_(self._penalty.gradient(self.heads.text.detach() - self._start))
        return loss

    def _shaken(self, captions_CD: Tensor, generator: torch.Generator) -> Tensor:
        count, width = captions_CD.shape
        wordings = self._wordings[torch.randint(len(self._wordings), (count,), generator=generator)]
        directions = torch.randn(count, width, generator=generator) / math.sqrt(width)
        return captions_CD + self._noise * (PHRASE_NOISE * wordings + RANDOM_NOISE * directions)


def build_learner(phase: "Phase") -> Learner:
    assert phase.anchors is not None
    scale = float(phase.heads.log_scale.exp())
    return AnchoredLearner(*gathered_features(phase), phase.weights, phase.anchors, scale, phase.logit_bias)
