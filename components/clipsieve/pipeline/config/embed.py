"""Settings of the model and of the embed stage."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from clipsieve.errors import UserError
from clipsieve.pipeline.config.section import NOT_IDENTITY, Section, StageSection

if TYPE_CHECKING:
    from clipsieve.pipeline.job import Job

Precision = Literal["auto", "bf16", "fp32"]


class Model(Section):
    name: str = "hf-hub:timm/ViT-B-16-SigLIP"
    """An open_clip model: `hf-hub:REPO`, `local-dir:PATH`, or a name with `model.pretrained`."""
    pretrained: str | None = None
    """For a plain name: one of open_clip's tags, or a weights file."""
    logit_scale: float | None = Field(None, gt=0)
    """Overrides the model's scale: the multiplier, not its logarithm."""


class Embed(StageSection):
    precision: Precision = "auto"
    """`auto` is bf16 where the hardware has it, else fp32. Evaluation uses it too."""
    batch_size: Annotated[int | None, NOT_IDENTITY] = Field(None, ge=1)
    """Images per forward pass. Unset: 256 on a GPU, 8 on a CPU."""
    max_unreadable: Annotated[float, NOT_IDENTITY] = Field(0.05, ge=0, le=1)
    """The run stops if a larger share of the pool or the target is unreadable. Up to ten pairs always pass."""

    def check(self, job: "Job") -> None:
        if job.settings.pool.path is None:
            raise UserError("pool.path is not set; name your pairs in params.yaml, or with -s pool.path=PATH")
        for role in job.roles:
            job.shards(role)

    def identity(self, job: "Job") -> object:
        shards = {role: sorted(job.feature_key(shard) for shard in job.shards(role)) for role in job.roles}
        return shards, job.settings.model.logit_scale, job.model_identity() if job.embed_needs_model else None
