"""Settings of the train stage."""

from typing import TYPE_CHECKING

from clipsieve.pipeline.config.section import StageSection

if TYPE_CHECKING:
    from clipsieve.pipeline.config import Settings


class Train(StageSection):
    def is_on(self, settings: "Settings") -> bool:
        return False
