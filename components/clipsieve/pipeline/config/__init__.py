"""Every setting of a run, typed and validated: the contents of `params.yaml`."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from clipsieve.pipeline.config.embed import Embed, Model
from clipsieve.pipeline.config.evaluate import Evaluate
from clipsieve.pipeline.config.hygiene import Hygiene
from clipsieve.pipeline.config.promote import Promote
from clipsieve.pipeline.config.publish import Publish
from clipsieve.pipeline.config.report import Report
from clipsieve.pipeline.config.score import Score
from clipsieve.pipeline.config.section import NOT_IDENTITY, Section, StageSection
from clipsieve.pipeline.config.select import Select
from clipsieve.pipeline.config.sketch import Sketch
from clipsieve.pipeline.config.source import Source
from clipsieve.pipeline.config.synthesize import Synthesize
from clipsieve.pipeline.config.tracking import Tracking
from clipsieve.pipeline.config.train import Train
from clipsieve.pipeline.config.version import Version


class Settings(Section):
    workdir: Annotated[Path, NOT_IDENTITY] = Path("work")
    """Where artifacts and the default MLflow database live."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The one seed."""
    model: Model = Model()
    pool: Source = Source()
    target: Source = Source()
    embed: Embed = Embed()
    hygiene: Hygiene = Hygiene()
    sketch: Sketch = Sketch()
    score: Score = Score()
    select: Select = Select()
    synthesize: Synthesize = Synthesize()
    train: Train = Train()
    evaluate: Evaluate = Evaluate()
    report: Report = Report()
    version: Version = Version()
    publish: Publish = Publish()
    promote: Annotated[Promote, NOT_IDENTITY] = Promote()
    tracking: Annotated[Tracking, NOT_IDENTITY] = Tracking()

    def of(self, stage: str) -> StageSection:
        section: StageSection = getattr(self, stage)
        return section
