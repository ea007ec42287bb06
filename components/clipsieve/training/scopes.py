"""The table of training scopes: what learns. A new scope is one file in this package and one row. Imports no torch."""

from dataclasses import dataclass

from clipsieve.errors import UserError, suggestion
from clipsieve.settings import Settings
from clipsieve.settings.train import Train

FEWEST_FOR_BACKBONE = 4096  # pairs; after the text head, a smaller subset is topped up from the reach


@dataclass(frozen=True)
class Scope:
    learns: str  # in words, which name its phase in the log and the lineage
    build: str  # `module:function` in this package, which makes a `Learner` of a `Phase`
    cost: tuple[float, float, float]  # once, for each pair and for each pass of one, in pairs embedded; on a CPU
    # The recipe's defaults. The batch and the steps grow from these with the number of pairs.
    learning_rate: float
    batch_size: int = 64
    epochs: float = 5
    steps: int = 1
    warmup: float = 0.1
    # If not, stored features serve in place of images, one process trains, and the heads are also saved alone.
    trains_backbone: bool = True
    anchored: bool = False  # it learns past the model's own heads, and its phase has `anchors`
    after_heads: bool = False  # a phase of `heads` comes first
    settings: tuple[str, ...] = ()  # its own settings of `train` that change the result

    @property
    def holds_text_head(self) -> bool:
        """Whether it is, or begins with, the anchored text head."""
        return self.anchored or self.after_heads


SCOPES = {
    "heads_then_blocks": Scope(
        "image blocks",
        "image_blocks:build_learner",
        (1600, 0.5, 0.48),
        4e-5,
        batch_size=32,
        epochs=3,
        after_heads=True,
        settings=("blocks",),
    ),
    "heads": Scope(
        "text head",
        "text_head:build_learner",
        (600, 0, 0.002),
        1e-3,
        batch_size=256,
        steps=400,
        warmup=0.0,
        trains_backbone=False,
        anchored=True,
    ),
    "both_heads": Scope(
        "both heads",
        "heads:build_learner",
        (50, 0, 0.002),
        3e-4,
        batch_size=128,
        steps=300,
        warmup=0.0,
        trains_backbone=False,
    ),
    "last_blocks": Scope("last blocks", "last_blocks:build_learner", (1500, 0.8, 0.9), 1e-4, settings=("blocks",)),
    "full": Scope("whole model", "towers:build_learner", (2500, 0, 5), 1e-5),
}


def scope_named(name: str) -> Scope:
    if name not in SCOPES:
        raise UserError(f"train.scope is {name!r}; {suggestion(name, SCOPES)}")
    return SCOPES[name]


def settled(settings: Settings) -> Train:
    """`settings.train`, with the scope and the data that it leaves open chosen to suit the inputs."""
    train = settings.train
    if train.scope == "auto":
        scope = "full" if train.preset else "heads" if roles_without_images(settings) else "heads_then_blocks"
        train = train.model_copy(update={"scope": scope})
    in_reach = pairs_are_cheap(train) and settings.target.path and not train.preset
    return train.model_copy(update={"data": train.data or ("reach" if in_reach else "subset")})


def roles_without_images(settings: Settings) -> list[str]:
    """Those that are trained on, and are only stored embeddings."""
    train = settings.train
    sources = {"pool": (settings.pool, train.pool_images), "target": (settings.target, train.target_images)}
    return [
        role
        for role, (it, images) in sources.items()
        if it.embeddings and it.path and not images and train.trains_on(role)
    ]


def phase_settings(train: Train) -> list[Train]:
    """For each phase in turn. If there are two, the user's length, batch and rates are meant for the backbone."""
    if not scope_named(train.scope).after_heads:
        return [train]
    own = ("preset", "steps", "epochs", "batch_size", "learning_rate", "warmup", "weight_decay")
    return [train.model_copy(update=dict.fromkeys(own) | {"scope": "heads"}), train]


def needs_images(train: Train) -> bool:
    """Stored features serve only a frozen backbone, and only that of the model which made them."""
    return scope_named(train.scope).trains_backbone or train.model.name is not None


def pairs_are_cheap(train: Train) -> bool:
    """The anchored head on stored features, for which more pairs cost next to nothing."""
    return scope_named(train.scope).holds_text_head and not train.model.name
