"""What every group of settings has in common."""

from typing import Any

from pydantic import BaseModel, ConfigDict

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
