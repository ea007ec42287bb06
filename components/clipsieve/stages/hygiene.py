"""hygiene: find the pairs that no selector should take. Nothing is deleted; each is recorded with its reason."""

from pathlib import Path
from typing import TYPE_CHECKING

from clipsieve.errors import UserError
from clipsieve.io.images import DECODER_REVISION
from clipsieve.progress import log
from clipsieve.readers.benchmarks.named import named_benchmarks
from clipsieve.stages.definition import Definition
from clipsieve.stages.embed import group_hashes
from clipsieve.stages.model import model_features
from clipsieve.stages.sharing import crew_of, in_parts, pool_pieces
from clipsieve.store.artifacts import Summary
from clipsieve.store.crew import Crew

if TYPE_CHECKING:
    from clipsieve.features.stored import Features
    from clipsieve.selection.hygiene import Patients, Verdicts
    from clipsieve.stages.job import Job


def is_on(job: "Job") -> bool:
    settings = job.settings.hygiene
    checks_tests = _checks_benchmarks(job) or _checks_groups(job)
    return settings.duplicates or settings.captions or settings.target_holdout > 0 or checks_tests


def check(job: "Job") -> None:
    if job.settings.hygiene.target_holdout and "target" not in job.roles:
        lack = (
            "names cannot be held out; set target.path to pairs"
            if job.names()
            else "there is no target; set target.path"
        )
        raise UserError(f"hygiene.target_holdout is set, as by `compare`, but {lack}")
    if _checks_benchmarks(job):
        job.model_folder()


def key(job: "Job") -> object:
    settings, benchmarks = job.settings.hygiene, named_benchmarks(job.settings) if _checks_benchmarks(job) else []
    tests = [(benchmark.name, benchmark.test.identity(job.store.digest)) for benchmark in benchmarks]
    model = (job.model_identity(), job.settings.embed.rounding, DECODER_REVISION) if tests else None
    grouped = named_benchmarks(job.settings) if _checks_groups(job) and not benchmarks else benchmarks
    patients = [(it.name, it.test.identity(job.store.digest), it.grouping()) for it in grouped if settings.test_groups]
    # The output of embed only numbers the groups, so other ids can give the same output.
    ids = [sorted(shard.grouping() for shard in job.shards(role)) for role in job.roles] if patients else None
    return (
        settings.duplicates,
        settings.captions,
        settings.target_holdout,
        tests,
        model,
        job.settings.seed,
        patients,
        ids,
    )


def run(job: "Job", out: Path) -> Summary:
    verdicts = _judge(job, crew_of(job, "hygiene"))
    counts: Summary = {role: verdicts[role].write(out) for role in job.roles}
    lines = (
        f"{role}: " + ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in counts[role].items())
        for role in job.roles
    )
    return counts | {"headline": "\n".join(lines)}


def _judge(job: "Job", crew: Crew) -> "dict[str, Verdicts]":
    from clipsieve.selection.hygiene import judge_pairs

    tests = {}
    if _checks_benchmarks(job) and (benchmarks := named_benchmarks(job.settings)):
        model = model_features(job, "test images", "set hygiene.test_copies=false")
        for benchmark in benchmarks:
            tests[benchmark.name] = model.heads.embed_image(model.images(benchmark)).half(), model.thumbnails(benchmark)
    features = [job.features(role) for role in job.roles]
    patients = _patients(job, features) if _checks_groups(job) else None
    return judge_pairs(features, tests, job.settings.hygiene, patients, crew)


def _patients(job: "Job", features: "list[Features]") -> "Patients | None":
    from clipsieve.evaluation.examples import stored_examples
    from clipsieve.selection.hygiene import Patients

    benchmarks = named_benchmarks(job.settings)
    tested = {it.name: stored_examples(job.store, it)["patient"].to_numpy() for it in benchmarks}
    domain = [it.name for it in benchmarks if it.kind == "domain"]
    unchecked = [f"the {part.role}" for part in features if domain and not part.groups.any()]
    unchecked += [name for name in domain if not tested[name].any()]
    if unchecked:  # not in the summary, which would make a new benchmark retrain the model
        log.warning("hygiene: no patient groups in %s, so a test patient may be trained on", ", ".join(unchecked))
    tested = {name: hashes for name, hashes in tested.items() if hashes.any()}
    by_role = {str(it.role): group_hashes(job, it.role, it.hashes) for it in features if tested and it.groups.any()}
    return Patients(by_role, tested) if by_role else None


def _checks_groups(job: "Job") -> bool:
    return job.settings.hygiene.test_groups and job.is_on("evaluate")


def _checks_benchmarks(job: "Job") -> bool:
    return job.settings.hygiene.test_copies and job.is_on("evaluate")


DEFINITION = Definition(
    revision=3, is_on=is_on, check=check, key=key, run=run, run_part=in_parts("hygiene", _judge), pieces=pool_pieces
)
