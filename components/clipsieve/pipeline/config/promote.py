"""Settings of promotion."""

from clipsieve.pipeline.config.section import Section


class Promote(Section):
    pass
