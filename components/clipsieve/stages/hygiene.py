"""hygiene: find the pairs that no selector should take. Nothing is deleted; each is recorded with its reason."""

from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.errors import UserError
from clipsieve.io.images import DECODER_REVISION
from clipsieve.readers.benchmarks.named import named_benchmarks
from clipsieve.stages.definition import Definition
from clipsieve.stages.model import model_features
from clipsieve.store.artifacts import Summary

if TYPE_CHECKING:
    from clipsieve.stages.job import Job


def is_on(job: "Job") -> bool:
    settings = job.settings.hygiene
    return settings.duplicates or settings.captions or settings.target_holdout > 0 or _checks_benchmarks(job)


def check(job: "Job") -> None:
    if job.settings.hygiene.target_holdout and "target" not in job.roles:
        raise UserError("hygiene.target_holdout is set, but there is no target; set target.path")
    if _checks_benchmarks(job):
        job.model_folder()


def key(job: "Job") -> object:
    settings, benchmarks = job.settings.hygiene, named_benchmarks(job.settings) if _checks_benchmarks(job) else []
    tests = [(benchmark.name, benchmark.test.identity(job.store.digest)) for benchmark in benchmarks]
    model = (job.model_identity(), job.settings.embed.precision == "fp32", DECODER_REVISION) if tests else None
    return settings.duplicates, settings.captions, settings.target_holdout, tests, model, job.settings.seed


def run(job: "Job", out: Path) -> Summary:
    from clipsieve.selection.hygiene import judge_pairs

    tests = {}
    if _checks_benchmarks(job) and (benchmarks := named_benchmarks(job.settings)):
        model = model_features(job, "test images", "set hygiene.test_copies=false")
        for benchmark in benchmarks:
            tests[benchmark.name] = model.heads.embed_image(model.images(benchmark)).half(), model.thumbnails(benchmark)
    verdicts = judge_pairs([job.features(role) for role in job.roles], tests, job.settings.hygiene)
    counts: Summary = {role: verdicts[role].write(out) for role in job.roles}
    lines = (
        f"{role}: " + ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in counts[role].items())
        for role in job.roles
    )
    return counts | {"headline": "\n".join(lines)}


def _checks_benchmarks(job: "Job") -> bool:
    return job.settings.hygiene.test_copies and job.is_on("evaluate")


DEFINITION = Definition(revision=2, is_on=is_on, check=check, key=key, run=run)
