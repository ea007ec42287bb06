"""Settings of the evaluate stage."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BeforeValidator

from clipsieve.errors import UserError
from clipsieve.progress import log
from clipsieve.settings.section import StageSection

if TYPE_CHECKING:
    from clipsieve.settings import Settings
    from clipsieve.stages.job import Job

Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value or ())]


class Evaluate(StageSection):
    path: Path | None = None
    """Your own benchmarks: one, or a folder of them. With neither this nor `benchmarks`, nothing is evaluated."""
    general: Names = ()
    """Those under `path` that count in the general mean. Well-known general sets need no listing."""
    domain: Names = ()
    """Those under `path` that count in the domain mean although they have the name of a general set."""
    benchmarks: Names = ()
    """Published benchmarks: the suites `medical` and `general`, or names from `clipsieve benchmarks list`."""
    downloads: Path | None = None
    """Where `clipsieve benchmarks fetch` keeps them. Unset: `benchmarks` in the workdir."""
    medmnist_side: Literal[28, 64, 128, 224] = 224
    """The image size at which the MedMNIST sets are fetched and measured."""

    def is_on(self, settings: "Settings") -> bool:
        return bool(self.path or self.benchmarks)

    def check(self, job: "Job") -> None:
        from clipsieve.evaluation.examples import stored_examples
        from clipsieve.evaluation.find import survey

        found, missing = survey(job.settings)
        fetch = f"`clipsieve benchmarks fetch {' '.join(self.benchmarks)}`"
        if not found:
            raise UserError(f"none of evaluate.benchmarks is in the download folder; run {fetch}")
        if missing:
            log.warning("evaluate: %s will be left out; %s gets what is missing", ", ".join(missing), fetch)
        for benchmark in found:
            stored_examples(job.store, benchmark)

    def identity(self, job: "Job") -> object:
        if not self.is_on(job.settings):
            return None
        from clipsieve.evaluation.find import named_benchmarks

        found = [(it.name, it.kind, it.identity(job.store.digest)) for it in named_benchmarks(job.settings)]
        base = job.model_identity(job.settings.train.base_model(job.settings))
        return sorted(found), sorted(self.benchmarks), base, job.settings.embed.precision
