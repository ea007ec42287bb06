"""One stretch of training: pairs, a scope and a recipe give a learner, which `loop.fit` then trains."""

import math
import pkgutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from clipsieve.features.stored import Features
from clipsieve.methods.heads import Heads
from clipsieve.models.split import SplitModel
from clipsieve.settings.inputs import LongCaptions
from clipsieve.settings.train import Train
from clipsieve.training.anchors import Anchors
from clipsieve.training.learner import Learner
from clipsieve.training.pairs import ImagePairs, one_after_another
from clipsieve.training.process_group import ProcessGroup
from clipsieve.training.recipe import Recipe, RecipeRule
from clipsieve.training.scopes import Scope, needs_images, scope_named
from clipsieve.training.sources import Sources, loss_weights


@dataclass(eq=False, kw_only=True)
class Phase:
    sources: Sources
    settings: Train
    seed: int
    model: SplitModel
    logit_scale: float | None
    identity_heads: bool  # the stored features have passed the model's heads
    long_captions: LongCaptions
    group: ProcessGroup
    scratch: Path
    anchors: Anchors | None = None
    after: "Phase | None" = None  # the phase that trained the text head which this one starts from

    def __post_init__(self) -> None:
        self.scratch.mkdir(parents=True, exist_ok=True)

    @property
    def scope(self) -> Scope:
        return scope_named(self.settings.scope)

    @cached_property
    def pairs(self) -> dict[str, Features | ImagePairs]:
        """In the order of the learner's rows."""
        reads_images = needs_images(self.settings)
        return {
            name: part.images(self.scratch / name) if reads_images or part.features is None else part.features
            for name, part in self.sources.parts().items()
        }

    @cached_property
    def rows(self) -> dict[str, np.ndarray]:
        ends = np.cumsum([len(part) for part in self.pairs.values()])
        return {
            name: np.arange(end - len(part), end) for (name, part), end in zip(self.pairs.items(), ends, strict=True)
        }

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {name: len(self.pairs[name]) for name in self.sources.training}

    @cached_property
    def weights(self) -> Tensor:
        return loss_weights(list(self.sources.training.values()), list(self.sizes.values()))

    @cached_property
    def recipe(self) -> Recipe:
        return RecipeRule.for_settings(self.settings, self.seed).recipe(len(self.weights))

    @property
    def past_heads(self) -> bool:
        """Whether new heads follow the model's own."""
        return self.scope.anchored or (self.identity_heads and not needs_images(self.settings))

    @cached_property
    def heads(self) -> Heads:
        """Those that training starts from."""
        heads = self.model.heads
        if self.logit_scale:
            heads = replace(heads, log_scale=torch.tensor(math.log(self.logit_scale)))
        return Heads.identity(heads.image.shape[1], float(heads.log_scale.exp())) if self.past_heads else heads

    @property
    def logit_bias(self) -> float | None:
        bias = self.model.backbone.logit_bias
        return None if bias is None else bias.item()

    @cached_property
    def learner(self) -> Learner:
        return pkgutil.resolve_name(f"{__package__}.{self.scope.build}")(self)

    @cached_property
    def image_pairs(self) -> ImagePairs:
        """All rows, for a scope that trains the backbone."""
        return one_after_another([part for part in self.pairs.values() if isinstance(part, ImagePairs)])

    def trained_heads(self) -> Heads:
        """Folded into the model's own, where they follow those."""
        own, heads = self.model.heads, self.learner.heads_now()
        image = own.image @ heads.image if self.past_heads else heads.image
        return Heads(image, own.text @ heads.text if self.past_heads or self.after else heads.text, heads.log_scale)

    def rows_in(self, earlier: "Phase") -> np.ndarray:
        """Where each pair for training or validation stands in `earlier`, which has them all."""
        theirs, rows = earlier.sources.parts(), []
        for name, part in (self.sources.training | self.sources.validation).items():
            whole = theirs[name].features
            kept = np.isin(whole.hashes, part.features.hashes) if whole and part.features else slice(None)
            rows.append(earlier.rows[name][kept])
        return np.concatenate(rows)
