"""What every group of settings has in common."""

from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict

if TYPE_CHECKING:
    from clipsieve.settings import Settings
    from clipsieve.stages.job import Job
    from clipsieve.store.artifacts import Artifact

# Marks a setting that changes where or how fast work is done but never its result: `Annotated[int, NOT_IDENTITY]`.
NOT_IDENTITY = object()


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    def fingerprint(self) -> dict[str, Any]:
        """The values that can affect a result."""
        fields = type(self).model_fields
        return {
            name: value.fingerprint() if isinstance(value, Section) else value
            for name, value in self
            if NOT_IDENTITY not in fields[name].metadata
        }


class StageSection(Section):
    """The settings of the stage of the same name, and what follows from them before any model is loaded."""

    def is_on(self, settings: "Settings") -> bool:
        """Whether the stage has work to do."""
        return True

    def unused_needs(self, settings: "Settings") -> set[str]:
        """Stages that the graph puts before this one, but whose output it does not read under these settings."""
        return set()

    def check(self, job: "Job") -> None:
        """Raise UserError for whatever is sure to fail later."""

    def identity(self, job: "Job") -> object:
        """All that the output depends on, apart from the stages before it."""
        return self.fingerprint(), job.settings.seed

    def still_holds(self, job: "Job", artifact: "Artifact") -> bool:
        """Whether what a finished output says of the world outside the store, such as a tag, is still so."""
        return True
