"""Settings of the publish stage."""

import re

from pydantic import field_validator

from clipsieve.settings.section import Section


class Publish(Section):
    name: str = "clipsieve"
    """The registered model in MLflow. The latest run's version is `models:/NAME@candidate`."""

    @field_validator("name")
    @classmethod
    def _fits_in_a_model_uri(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w.-]{0,199}", name):
            raise ValueError("use letters, digits, dots, dashes and underscores")
        return name
