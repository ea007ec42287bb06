"""Every setting of a run, typed and validated: the contents of `params.yaml`."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from clipsieve.settings.curation import Hygiene, Score, Select, Sketch, Synthesize
from clipsieve.settings.inputs import Embed, Model, Source
from clipsieve.settings.results import Evaluate, Promote, Publish, Report, Tracking, Version
from clipsieve.settings.section import NOT_IDENTITY, Section
from clipsieve.settings.train import Train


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
