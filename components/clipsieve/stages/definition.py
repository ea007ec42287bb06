"""What a stage tells the runner about itself."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.store.artifacts import Artifact, Summary

if TYPE_CHECKING:
    from clipsieve.stages.job import Job


@dataclass(frozen=True, kw_only=True)
class Definition:
    # Raise it whenever the same inputs give another result. A test pins a seeded output to it.
    revision: int = 1
    # All that the result depends on, apart from earlier stages: the settings in use, with defaults filled in, and the
    # identity of any other file that is read.
    key: Callable[["Job"], object]
    # Writes the stage's files into an empty folder. MLflow records the numbers in the summary.
    run: Callable[["Job", Path], Summary]
    # Raises UserError for whatever is sure to fail later.
    check: Callable[["Job"], None] = lambda job: None
    is_on: Callable[["Job"], bool] = lambda job: True
    # Stages that the graph puts first, but that need not run for this one under these settings.
    unneeded: Callable[["Job"], Collection[str]] = lambda job: ()
    # Stages that do run first, but whose output is not read. They are no part of the key.
    unread: Callable[["Job"], Collection[str]] = lambda job: ()
    # Whether what a finished output says of the world outside the store, such as a tag, is still so.
    still_holds: Callable[["Job", Artifact], bool] = lambda job, artifact: True
    # For a stage that fans out: does share `part` of `parts` ahead, for `run` to find in the store.
    run_part: Callable[["Job", int, int], object] | None = None
    # How many pieces are left to share out. A wrong count costs only time, since `run` does whatever is missing.
    pieces: Callable[["Job"], int] = lambda job: 0
