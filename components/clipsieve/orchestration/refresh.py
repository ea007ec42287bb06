"""A scheduled run: whether the pool has changed since the last model, and which subset then grows.

The runs' receipts tell, so a model counts whether Airflow, Kubeflow or the command line made it.
"""

from pathlib import Path

from clipsieve.errors import UserError
from clipsieve.progress import log
from clipsieve.stages.earlier import was_decided_on
from clipsieve.stages.embed import learning_key
from clipsieve.stages.job import Job
from clipsieve.stages.runner import check
from clipsieve.store.artifacts import MARKER, Artifact, key_of
from clipsieve.store.receipts import RECEIPTS_FOLDER, read_receipt
from clipsieve.versioning.dvc_project import open_project
from clipsieve.versioning.subset_versions import list_versions

Stages = dict[str, str]  # the key of each stage that a run finished


def refreshed(job: Job) -> Job | None:
    """The job, extending the last subset. None if the last model was made from these very pairs."""
    if not job.is_on("publish"):
        raise UserError("a scheduled run ends in a promotion, which needs MLflow; set tracking.enabled")
    if not job.is_on("evaluate"):
        raise UserError("a scheduled run ends in a promotion, which needs scores; set evaluate.path or .benchmarks")
    check(job, ["embed"])
    runs, name = _runs_of_last_model(job), job.settings.publish.name
    embedded = [stages["embed"] for stages in runs if "embed" in stages]
    if any(key == job.key("embed") or _same_pairs_mark(job, key).exists() for key in embedded):
        log.info("the pool has not changed since the last version of %s, so there is nothing to do", name)
        return None
    log.info("the pool has changed since the last version of %s" if runs else "%s has no version yet", name)
    if earlier := _last_subset(job, runs):
        log.info("extending the subset %s", earlier)
        select = job.settings.select.model_copy(update={"extend": earlier})
        job = Job(job.settings.model_copy(update={"select": select}))
    if job.settings.embed.screen:
        (mark := _same_pairs_mark(job, job.key("embed"))).parent.mkdir(mode=0o700, exist_ok=True)
        mark.touch()
    if not job.settings.select.decisions and was_decided_on(job):  # nobody is there to read a warning
        raise UserError(
            f"the subset {job.settings.select.extend} was made with decisions; set select.decisions in the settings, "
            "or dropped pairs would be trained on"
        )
    return job


def _same_pairs_mark(job: Job, embed_key: str) -> Path:
    """Says that this key is of the job's pairs too: behind a screen, it also follows the subset and the decisions."""
    return job.store.workdir / "plans" / f"{key_of(learning_key(job), embed_key)}.same"


def _runs_of_last_model(job: Job) -> list[Stages]:
    """Several, if a change of the pool left the subset and the weights as they were."""
    runs: dict[str, list[Stages]] = {}
    registered: dict[str, Artifact] = {}
    for file in (job.store.workdir / RECEIPTS_FOLDER).glob("*.json"):
        stages = receipt.stages if (receipt := read_receipt(file)) else {}
        published = job.store.find("publish", stages["publish"]) if "publish" in stages else None
        if published and published.summary["name"] == job.settings.publish.name:
            registered[published.key] = published
            runs.setdefault(published.key, []).append(stages)
    last = max(registered.values(), key=lambda it: (it.path / MARKER).stat().st_mtime_ns, default=None)
    return runs[last.key] if last else []


def _last_subset(job: Job, runs: list[Stages]) -> str | None:
    """The newest version comes first, since people may have reviewed the subset since the last model."""
    version = job.settings.version
    if version.name and (versions := list_versions(open_project(version).git, version.name)):
        return versions[-1].tag
    subsets = (job.store.find("select", stages["select"]) for stages in runs if "select" in stages)
    return next((str(subset.path) for subset in subsets if subset), None)
