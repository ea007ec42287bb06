"""Settings of the model and of the embed stage."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from clipsieve.errors import UserError
from clipsieve.settings.section import NOT_IDENTITY, Section, StageSection

if TYPE_CHECKING:
    from clipsieve.models.encoder import Encoder
    from clipsieve.stages.job import Job, Role
    from clipsieve.store.artifacts import Artifact

Precision = Literal["auto", "bf16", "fp32"]

ALWAYS_TOLERATED = 10  # unreadable pairs; in a small pool a single one is already a large share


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

    def still_holds(self, job: "Job", artifact: "Artifact") -> bool:
        """Neither check is part of the key, so a finished output must pass them as a new one would."""
        for role in job.roles:
            self.require_readable(role, artifact.summary[role]["pairs"], artifact.summary[role]["reasons"])
        self.require_one_space(job)
        return True

    def require_readable(self, role: "Role", kept: int, reasons: Mapping[str, int]) -> None:
        """`reasons` counts the skipped pairs."""
        read = kept + sum(reasons.values())
        limit = max(ALWAYS_TOLERATED, self.max_unreadable * read)
        if kept and read - kept <= limit:
            return
        from clipsieve.features.index import REPEAT  # imports torch, which a cached run is usually spared
        from clipsieve.readers.pairs import NOT_DOWNLOADED

        unreadable = sum(count for reason, count in reasons.items() if reason not in (REPEAT, NOT_DOWNLOADED))
        if not kept or unreadable > limit:
            advice = "mend them, or raise embed.max_unreadable" if kept else f"check {role}.path"
            raise UserError(
                f"{unreadable:,} of the {role}'s {read:,} pairs are unreadable ({main_causes(reasons)}); {advice}"
            )

    def require_one_space(self, job: "Job", encoder: "Callable[[], Encoder] | None" = None) -> None:
        """Stored embeddings meet the model here if it embeds the other side, or gives the logit scale."""
        from clipsieve.features.space import require_same_space

        if job.identity_heads and job.embed_needs_model:
            all_stored = all(getattr(job.settings, role).embeddings for role in job.roles)
            require_same_space(job, "set model.logit_scale to select without one" if all_stored else None, encoder)


def main_causes(reasons: Mapping[str, int]) -> str:
    return ", ".join(f"{reason}: {count:,}" for reason, count in Counter(reasons).most_common(3))
