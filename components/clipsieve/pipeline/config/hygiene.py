"""Settings of the hygiene stage."""

from typing import TYPE_CHECKING

from clipsieve.pipeline.config.section import StageSection

if TYPE_CHECKING:
    from clipsieve.pipeline.config import Settings


class Hygiene(StageSection):
    def is_on(self, settings: "Settings") -> bool:
        return False
