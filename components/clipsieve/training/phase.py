"""One stretch of training: pairs, a scope and a recipe give a learner, which `loop.fit` then trains."""

import math
import pkgutil
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from clipsieve.methods.heads import Heads
from clipsieve.models.split import load_split
from clipsieve.settings.inputs import LongCaptions
from clipsieve.settings.train import Train
from clipsieve.training.anchors import Anchors
from clipsieve.training.learner import Learner
from clipsieve.training.pairs import ImagePairs, one_after_another
from clipsieve.training.process_group import ProcessGroup
from clipsieve.training.recipe import RecipeRule
from clipsieve.training.scopes import needs_images, scope_named
from clipsieve.training.sources import Sources, loss_weights


class Phase:
    """Starts from the model in `folder`. Where stored features are `past_heads`, new heads follow the model's own."""

    def __init__(
        self,
        sources: Sources,
        settings: Train,
        seed: int,
        folder: Path,
        logit_scale: float | None,
        past_heads: bool,
        group: ProcessGroup,
        scratch: Path,
        anchors: Anchors | None = None,
        long_captions: LongCaptions = "cut",
    ) -> None:
        self.settings, self.scope, self.group, self.scratch = settings, scope_named(settings.scope), group, scratch
        self.pairs = {  # in the order of the learner's rows
            name: part.images(scratch / name) if needs_images(settings) or part.features is None else part.features
            for name, part in (sources.training | sources.validation).items()
        }
        self.sizes = {name: len(self.pairs[name]) for name in sources.training}
        self.weights = loss_weights(list(sources.training.values()), list(self.sizes.values()))
        self.recipe = RecipeRule.for_settings(settings, seed).recipe(len(self.weights))

        self.long_captions = long_captions
        self.folder, self.model, self.anchors = folder, load_split(folder), anchors
        self.past_heads = past_heads or self.scope.anchored
        self.heads, bias = self.model.heads, self.model.backbone.logit_bias
        self.logit_bias = None if bias is None else bias.item()
        if logit_scale:
            self.heads = replace(self.heads, log_scale=torch.tensor(math.log(logit_scale)))
        if self.past_heads:
            self.heads = Heads.identity(self.heads.image.shape[1], float(self.heads.log_scale.exp()))

    @cached_property
    def learner(self) -> Learner:
        return pkgutil.resolve_name(f"{__package__}.{self.scope.build}")(self)

    @cached_property
    def image_pairs(self) -> ImagePairs:
        """All rows, for a scope that trains the backbone."""
        return one_after_another([part for part in self.pairs.values() if isinstance(part, ImagePairs)])

    def validation_rows(self) -> dict[str, np.ndarray]:
        ends = np.cumsum([len(part) for part in self.pairs.values()])
        parts = zip(self.pairs.items(), ends, strict=True)
        return {name: np.arange(end - len(part), end) for (name, part), end in parts if name not in self.sizes}
