"""Every setting of a run, typed and validated: the contents of `params.yaml`."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from clipsieve.settings.embed import Embed, Model
from clipsieve.settings.evaluate import Evaluate
from clipsieve.settings.hygiene import Hygiene
from clipsieve.settings.promote import Promote
from clipsieve.settings.publish import Publish
from clipsieve.settings.report import Report
from clipsieve.settings.score import Score
from clipsieve.settings.section import NOT_IDENTITY, Section
from clipsieve.settings.select import Select
from clipsieve.settings.sketch import Sketch
from clipsieve.settings.source import Source
from clipsieve.settings.synthesize import Synthesize
from clipsieve.settings.tracking import Tracking
from clipsieve.settings.train import Train
from clipsieve.settings.version import Version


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
