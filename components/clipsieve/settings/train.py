"""Settings of the train stage."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, model_validator

from clipsieve.settings.inputs import Model, Precision
from clipsieve.settings.section import NOT_IDENTITY, Section

if TYPE_CHECKING:
    from clipsieve.settings import Settings

Loss = Literal["infonce", "sigmoid"]
Data = Literal["reach", "subset", "real", "synthetic", "pool", "target"]


class OtherModel(Section):
    name: str | None = None
    """The model to train, named like `model.name`. Unset: the model that scored the pool."""
    pretrained: str | None = None
    """For a plain name: one of open_clip's tags, or a weights file."""


class Train(Section):
    scope: str = "auto"
    """What learns: `heads_then_blocks` (`auto`, given images), `heads`, `both_heads`, `last_blocks` or `full`."""
    blocks: int | None = Field(None, ge=1)
    """How many last blocks learn. Unset: half of the image tower's; for `last_blocks`, 2 of each tower."""
    data: Data | None = None
    """`reach`, `subset`, `real`, `synthetic`, `pool` or `target`. Unset: `reach` for the text head, else `subset`."""
    target: bool = True
    """Train on the target's pairs too, less the part kept for validation."""
    model: OtherModel = OtherModel()
    pool_images: Annotated[str | None, NOT_IDENTITY] = None
    """If the pool is stored embeddings: a pool of images with the same uids."""
    target_images: Annotated[str | None, NOT_IDENTITY] = None
    """The same for the target."""
    preset: Literal["chips"] | None = None
    """`chips`: the paper's whole model, batch of 32,768, rate of 1e-6 and 5 epochs, wherever they are not set."""
    loss: Loss = "infonce"
    """`infonce` or `sigmoid`. Either works with any model."""
    mask_same_caption: bool | None = None
    """Pairs with the same caption are not each other's negatives. Unset: true."""
    epochs: float | None = Field(None, gt=0)
    """Unset: 3 for the default scope's blocks; else 5, and at least 400 steps for `heads`, or 300 for `both_heads`."""
    steps: int | None = Field(None, ge=1)
    """A fixed number of steps in place of `epochs`, for comparing subsets of different sizes."""
    batch_size: int | None = Field(None, ge=2)
    """The contrastive batch, over all processes. Unset: 32 to 256 by scope, growing with the pairs up to 32,768."""
    learning_rate: float | None = Field(None, gt=0)
    """The peak rate. Unset: 4e-5 for the default scope's blocks, and from 1e-5 for `full` to 1e-3 for `heads`."""
    warmup: float | None = Field(None, ge=0, lt=1)
    """The share of the steps over which the rate rises. Unset: 0.1, or 0 if only heads learn."""
    weight_decay: float | None = Field(None, ge=0)
    """AdamW's decay of matrices. Unset: 0."""
    precision: Precision = "auto"
    """Of the backbone's arithmetic; weights stay in fp32. `auto` is bf16 where the hardware has it."""
    mix: float | None = Field(None, gt=0, le=1)
    """The adapted weights' share in the exported model, beside the base's. Unset: chosen on validation data."""
    validation: float = Field(0.2, ge=0, lt=1)
    """The share of the target, or of a large `reach`, kept for choosing the mix: 16 to 512 pairs, or none."""
    max_forgetting: float = Field(1.0, ge=0)
    """The points, beyond sampling noise, that the chosen mix may lose on unused pool pairs far from the target."""
    micro_batch_size: Annotated[int | None, NOT_IDENTITY] = Field(None, ge=1)
    """Pairs in memory at once. It does not change the gradient. Unset: 128, or 32 for `full` on a CPU."""
    activation_checkpointing: Annotated[bool, NOT_IDENTITY] = False
    """Recompute each block in the backward pass, for models too large for a useful micro-batch."""
    compile: Annotated[bool | None, NOT_IDENTITY] = None
    """Use torch.compile. Unset: on a GPU, once a process has half a million pairs to pass, if gcc is there."""
    cache_gb: Annotated[float, NOT_IDENTITY] = Field(4.0, ge=0)
    """Main memory in each process for the frozen blocks' output, which spares running them again."""
    processes: Annotated[int | None, NOT_IDENTITY] = Field(None, ge=1)
    """Processes on this machine. Unset: one for each GPU. Under torchrun, torchrun decides."""
    checkpoint_minutes: Annotated[float, NOT_IDENTITY] = Field(10.0, ge=0)
    """Time between checkpoints. SIGTERM and Ctrl-C also write one."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("train.steps and train.epochs are both set; keep one")
        if self.model.pretrained and not self.model.name:
            raise ValueError("train.model.pretrained is set without train.model.name; name the architecture too")
        return self

    def base_model(self, settings: "Settings") -> Model:
        """The model that training starts from."""
        return Model(name=self.model.name, pretrained=self.model.pretrained) if self.model.name else settings.model

    def trains_on(self, role: str) -> bool:
        """Whether pairs of the `pool`, or of the `target`, are trained on."""
        return self.data != "target" if role == "pool" else self.data == "target" or self.target
