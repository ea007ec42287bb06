"""Settings of the model and of the embed stage."""

from typing import Annotated, Literal

from pydantic import Field

from clipsieve.settings.section import NOT_IDENTITY, Section

Precision = Literal["auto", "bf16", "fp32"]


class Model(Section):
    name: str = "hf-hub:timm/ViT-B-16-SigLIP"
    """An open_clip model: `hf-hub:REPO`, `local-dir:PATH`, or a name with `model.pretrained`."""
    pretrained: str | None = None
    """For a plain name: one of open_clip's tags, or a weights file."""
    logit_scale: float | None = Field(None, gt=0)
    """Overrides the model's scale: the multiplier, not its logarithm."""


class Embed(Section):
    precision: Precision = "auto"
    """`auto` is bf16 where the hardware has it, else fp32. Evaluation uses it too."""
    batch_size: Annotated[int | None, NOT_IDENTITY] = Field(None, ge=1)
    """Images per forward pass. Unset: 256 on a GPU, 8 on a CPU."""
    max_unreadable: Annotated[float, NOT_IDENTITY] = Field(0.05, ge=0, le=1)
    """The run stops if a larger share of the pool or the target is unreadable. Up to ten pairs always pass."""
