"""Settings of the model and of the embed stage."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from clipsieve.settings.section import NOT_IDENTITY, Section

if TYPE_CHECKING:
    pass

Precision = Literal["auto", "bf16", "fp32"]

ALWAYS_TOLERATED = 10  # unreadable pairs; in a small pool a single one is already a large share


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


def main_causes(reasons: Mapping[str, int]) -> str:
    return ", ".join(f"{reason}: {count:,}" for reason, count in Counter(reasons).most_common(3))
