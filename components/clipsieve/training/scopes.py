"""The table of training scopes: what learns. A new scope is one file in this package and one row. Imports no torch."""

from dataclasses import dataclass

from clipsieve.errors import UserError, suggestion
from clipsieve.settings.train import Data, Train


@dataclass(frozen=True)
class Scope:
    build: str  # `module:function` in this package, which makes a `Learner` of a `Phase`
    # The recipe's defaults. The batch and the steps grow from these with the number of pairs.
    learning_rate: float
    batch_size: int = 64
    steps: int = 1
    warmup: float = 0.1
    # If not, stored features serve in place of images, one process trains, and the heads are also saved alone.
    trains_backbone: bool = True
    anchored: bool = False  # it learns past the model's own heads, and its phase has `anchors`
    settings: tuple[str, ...] = ()  # its own settings of `train` that change the result


SCOPES = {
    "full": Scope("towers:build_learner", 1e-5),
    "last_blocks": Scope("last_blocks:build_learner", 1e-4, settings=("blocks",)),
    "heads": Scope(
        "text_head:build_learner", 1e-3, batch_size=256, steps=400, warmup=0.0, trains_backbone=False, anchored=True
    ),
    "both_heads": Scope("heads:build_learner", 3e-4, batch_size=128, steps=300, warmup=0.0, trains_backbone=False),
}


def scope_named(name: str) -> Scope:
    if name not in SCOPES:
        raise UserError(f"train.scope is {name!r}; {suggestion(name, SCOPES)}")
    return SCOPES[name]


def needs_images(train: Train) -> bool:
    """Stored features serve only a frozen backbone, and only that of the model which made them."""
    return scope_named(train.scope).trains_backbone or train.model.name is not None


def pairs_are_cheap(train: Train) -> bool:
    """The anchored head on stored features: more pairs, or a second fit, cost next to nothing."""
    return scope_named(train.scope).anchored and not needs_images(train)


def data_of(train: Train, has_target: bool = True) -> Data:
    """Unless the user or a preset chose: all pairs in reach where they are cheap, or else the subset."""
    return train.data or ("reach" if pairs_are_cheap(train) and has_target and not train.preset else "subset")
