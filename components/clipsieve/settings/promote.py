"""Settings of promotion."""

from pydantic import Field

from clipsieve.settings.section import Section


class Promote(Section):
    min_domain_gain: float = Field(0, ge=0, le=100)
    """The whole interval of the gain on the domain must lie above this many points."""
    max_general_loss: float | None = Field(3, ge=0, le=100)
    """The interval of the loss of general accuracy must end within this many points. Null: no limit."""
    max_benchmark_loss: float | None = Field(3, ge=0, le=100)
    """No single benchmark may clearly lose more than this many points. Null: no limit."""
    confidence: float = Field(0.95, ge=0.5, le=0.999)
    """The coverage of the intervals."""

    def loss_limit(self, kind: str) -> float | None:
        """For one benchmark. A general one may always lose as much as the general mean may."""
        if kind != "general" or self.max_benchmark_loss is None:
            return self.max_benchmark_loss
        return None if self.max_general_loss is None else max(self.max_benchmark_loss, self.max_general_loss)
