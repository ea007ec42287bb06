"""A comparison for MLflow, with only the settings that it went by. It trains by a recipe of its own."""

from dataclasses import asdict
from pathlib import Path

from clipsieve.registry.comparisons import log_comparison
from clipsieve.selection.scorers import needed_scorers
from clipsieve.selection.selectors import scores_read, settings_in_use
from clipsieve.settings import Settings
from clipsieve.settings.public import public_settings
from clipsieve.stages.job import Job
from clipsieve.stages.tracking import datasets_of
from clipsieve.studies.compare.output import Comparison, as_children
from clipsieve.studies.compare.request import Request


def record(settings: Settings, job: Job, request: Request, folder: Path, comparison: Comparison) -> str | None:
    """`job` has the request's scoring settings. Returns the link to the run, where there is one."""
    if not settings.tracking.enabled:
        return None
    params = {f"compare.{name}": value for name, value in asdict(request).items()} | _settings_used(job, request)
    return log_comparison(settings, folder, params, datasets_of(job, job.artifact("embed")), as_children(comparison))


def _settings_used(job: Job, request: Request) -> dict[str, object]:
    selections = request.selections(job.settings)
    used = {"seed", "model.logit_scale", "pool", "target", "embed", "hygiene", "select.decisions", "select.extend"}
    used |= {f"select.{name}" for select in selections for name in settings_in_use(select)}
    used -= {"select.method", "select.fraction"}  # each row has its own
    if job.embed_needs_model:
        used.add("model")
    if job.is_on("evaluate"):  # hygiene keeps the test images out
        used |= {"evaluate", "model"}
    if any(map(scores_read, selections)):
        used.add("sketch" if job.is_on("sketch") else "sketch.batch_size")
        for scorer in needed_scorers(job.settings.score, job.settings.select).values():
            used |= {f"score.{name}" for name in scorer.settings}
            used |= {"select.prompt", "model"} if scorer.reads_prompt else set()
    return {key: value for key, value in public_settings(job.settings).items() if used & {key, key.partition(".")[0]}}
