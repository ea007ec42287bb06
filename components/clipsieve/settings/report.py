"""Settings of the report stage."""

from pydantic import Field

from clipsieve.settings.section import Section


class Report(Section):
    enabled: bool = True
    """Whether the run ends with an HTML page about it. MLflow gets a copy without pictures or captions."""
    pictures: bool = True
    """Whether the page in the workdir shows small copies of your images."""
    results: bool = True
    """Whether the page waits for training and evaluation. Without them, `--until report` shows the subset at once."""
    sample: int = Field(4000, ge=100, le=50_000)
    """The most pairs of the pool, and of the subset, that the charts are drawn from."""
    prototypes: int = Field(60, ge=0)
    """The most synthesized pairs on the contact sheet. Each adds about 25 kB."""
