"""Settings of the sketch stage."""

from typing import Literal

from pydantic import Field

from clipsieve.settings.section import Section


class Sketch(Section):
    solver: Literal["exact", "jl"] = "exact"
    """`exact` solves by conjugate gradients; `jl` solves in a Johnson-Lindenstrauss sketch, as the paper does."""
    dim: int = Field(4096, ge=1, le=32768)
    """k, the rows of the `jl` sketch. Memory grows with its square."""
    alpha: float = Field(0.7, ge=0, le=1)
    """α, the weight of the cross moment between different pairs in the curvature."""
    ridge: float = Field(1e-4, gt=0)
    """λ, as a share of the mean squared gradient norm."""
    batch_size: int = Field(256, ge=2)
    """Pairs per contrastive batch, here and in the score stage."""
    sample: int = Field(8192, ge=2)
    """About how many pool pairs estimate the curvature."""
    max_steps: int = Field(200, ge=1)
    """The most conjugate-gradient steps that `exact` takes."""
    tolerance: float | None = Field(None, gt=0, lt=1)
    """The relative residual at which `exact` stops. Unset: 0.01, or 1e-5 where steps cost next to nothing."""

    @property
    def tolerances(self) -> tuple[float, float]:
        """Where steps cost next to nothing, and elsewhere."""
        return self.tolerance or 1e-5, self.tolerance or 1e-2
