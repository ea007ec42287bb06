"""Settings of the evaluate stage."""

from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.pipeline.config.section import StageSection

if TYPE_CHECKING:
    from clipsieve.pipeline.config import Settings
    from clipsieve.pipeline.job import Job


class Evaluate(StageSection):
    path: Path | None = None
    """Your own benchmarks: one, or a folder of them."""
    general: tuple[str, ...] = ()
    """Those of your own that measure general skill. Well-known general sets are known by their names."""

    def is_on(self, settings: "Settings") -> bool:
        return self.path is not None

    def check(self, job: "Job") -> None:
        from clipsieve.benchmarks.examples import stored_examples
        from clipsieve.benchmarks.find import named_benchmarks

        for benchmark in named_benchmarks(job.settings):
            stored_examples(job.store, benchmark)

    def identity(self, job: "Job") -> object:
        if not self.is_on(job.settings):
            return None
        from clipsieve.benchmarks.find import named_benchmarks

        benchmarks = [(it.name, it.kind, it.identity(job.store.digest)) for it in named_benchmarks(job.settings)]
        base = job.model_identity(job.settings.train.base_model(job.settings))
        return benchmarks, base, job.settings.embed.precision
