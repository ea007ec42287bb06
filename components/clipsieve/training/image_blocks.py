"""The second phase of `heads_then_blocks`: the upper half of the image tower learns to meet the trained text head.

The text tower never runs. Captions are the first phase's stored embeddings, so thousands serve as further negatives.
The constants were chosen on held-out parts of two pools; see docs/training.md.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from clipsieve.features.stored import sample_embeddings
from clipsieve.hardware import compute_dtype
from clipsieve.methods.heads import Heads
from clipsieve.training.confinement import Moments, confine, input_moments
from clipsieve.training.heads import StoredTower, gathered_features
from clipsieve.training.last_blocks import CacheBudget, CachingTower, freeze_before
from clipsieve.training.learner import Batch, Learner, Tower
from clipsieve.training.losses import Contrast
from clipsieve.training.merging import MergingTower, can_merge
from clipsieve.training.phase import Phase
from clipsieve.training.recipe import Recipe
from clipsieve.training.sources import ANCHOR_SHARE, SAMPLED_IMAGES
from clipsieve.training.text_head import LOWEST_SCALE
from clipsieve.training.towers import backbone_towers, learning_parameters

MOST_NEGATIVES = 4096
ANCHOR_WEIGHT = 10.0  # of the squared distance between an anchor's embedding and its stored one
# Each mix costs a pass of the validation images. Unconfined, held-out images drifted beyond 0.7 and scored no better.
CONFINED_MIXES, UNCONFINED_MIXES = (0.0, 0.5, 1.0), (0.0, 0.4, 0.7)


class ImageLearner(Learner):
    lowers_scale = True

    def __init__(self, phase: Phase, head_phase: Phase, images: Tower, backbone: list[nn.Parameter]) -> None:
        first, places = head_phase.learner, phase.rows_in(head_phase)
        captions = StoredTower(gathered_features(head_phase)[1], first.device, places)
        # A low scale asks for wide margins, which hold for wordings that training never saw.
        log_scale = first.heads.log_scale.clamp(max=math.log(LOWEST_SCALE))
        super().__init__(
            Heads(phase.model.heads.image.to(first.device), first.heads.text, log_scale),
            [images, captions],
            first.caption_ids[places],
            phase.weights,
            backbone=backbone,
            frozen=("image", "text", "log_scale"),
            bias=phase.logit_bias,
            group=phase.group,
            dtype=compute_dtype(phase.settings.precision, first.device),
        )
        ids, rows = np.unique(self.caption_ids[: len(self.weights)], return_index=True)
        drawn = np.random.default_rng(phase.recipe.seed).permutation(len(ids))[:MOST_NEGATIVES]
        self._negative_ids, self._negatives = ids[drawn], self.heads.embed_text(captions(captions.load(rows[drawn])))

        self._anchor_rows, self._stored = np.empty(0, int), torch.empty(0)
        if (anchors := phase.sources.anchors) and anchors.features:
            self._anchor_rows = phase.rows["anchors"][anchors.features.shuffled(anchors.features.seed)]
            self._stored = sample_embeddings(anchors.features, len(self._anchor_rows), self.device)[0]
        self._seed = phase.recipe.seed
        # A whole pool holds the far images too, so then only the target shows the domain.
        by_target = {"pool", "target"} <= phase.sources.training.keys()
        self._domain_rows = phase.rows["target"] if by_target else np.arange(len(self.weights))
        self._confines = len(self._anchor_rows) >= SAMPLED_IMAGES
        self.mixes = CONFINED_MIXES if self._confines else UNCONFINED_MIXES

    def adapted_weights(self, base: Sequence[Tensor]) -> list[Tensor]:
        trained = self.weights_now()
        if not self._confines:
            return trained
        self.set_weights(base)
        domain = self._moments(np.random.default_rng(self._seed).permutation(self._domain_rows))
        changes = [end.sub_(start) for start, end in zip(base, trained, strict=True)]
        confine(dict(zip(self.parameters, changes, strict=True)), domain, self._moments(self._anchor_rows))
        return [change.add_(start) for start, change in zip(base, changes, strict=True)]

    def _moments(self, rows: np.ndarray) -> Moments:
        images, sample = self.towers[0], rows[:SAMPLED_IMAGES]
        pieces = np.array_split(sample, math.ceil(len(sample) / images.micro_batch_size))
        return input_moments(lambda: [images(images.load(piece)) for piece in pieces])

    def _own_gradients(self, batch: Batch, recipe: Recipe) -> Tensor:
        images = self.towers[0]
        with images.merging(batch.seed) if isinstance(images, MergingTower) else nullcontext():
            loss = super()._own_gradients(batch, recipe)

        count = min(len(self._anchor_rows), math.ceil(ANCHOR_SHARE * len(batch.rows)))
        drawn = np.random.default_rng(batch.seed).permutation(len(self._anchor_rows))[:count][self.group.share(count)]
        for start in range(0, len(drawn), images.micro_batch_size):
            some = drawn[start : start + images.micro_batch_size]
            embedded = self.heads.embed_image(images(images.load(self._anchor_rows[some])))
            self.loss_scale.backward(ANCHOR_WEIGHT / count * (embedded - self._stored[some]).square().sum())
        return loss

    def _contrast(self, batch: Batch, image: Tensor, captions: Tensor, recipe: Recipe) -> Contrast:
        absent = np.flatnonzero(~np.isin(self._negative_ids, self.caption_ids[batch.rows]))
        return replace(super()._contrast(batch, image, captions, recipe), other_texts_MD=self._negatives[absent])


def build_learner(phase: Phase) -> Learner:
    assert phase.after is not None
    backbone, (tower, _) = phase.model.backbone, backbone_towers(phase)
    for name, parameter in backbone.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and name.startswith("visual."))

    count = phase.settings.blocks or math.ceil(len(tower.blocks) / 2)
    images: Tower = tower  # all of which learns, if its blocks are not known
    if tower.blocks:
        freeze_before(tower.blocks[-count:][0], backbone, tower)
    if count < len(tower.blocks):
        budget = CacheBudget(phase.settings.cache_gb * 1e9)
        merges = can_merge(tower.blocks[-count:], backbone.visual)
        images = MergingTower(tower, count, budget, backbone.visual) if merges else CachingTower(tower, count, budget)

    return ImageLearner(phase, phase.after, images, learning_parameters(phase, tower.blocks[-count:]))
