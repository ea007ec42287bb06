"""A run's last task. It says what the run made, where to look at it, and what it did not make."""

from collections.abc import Collection
from typing import TypedDict

from clipsieve.registry.links import report_url, version_url
from clipsieve.registry.sharing import REPORT
from clipsieve.stages.job import Job
from clipsieve.store.artifacts import Artifact


class Outcome(TypedDict):
    lines: list[str]
    links: dict[str, str]  # by what they show: MLflow, Report and Version, as far as a server has them
    name: str
    version: int | None  # of the registered model


def sum_up(job: Job, stages: Collection[str]) -> Outcome:
    """Of a run in which these stages, as far as they are on, have finished."""
    made = {stage: job.artifact(stage) for stage in stages if job.is_on(stage)}
    settings, run = job.settings, job.tracked_run().url()
    number = made["publish"].summary["version"] if "publish" in made else None
    pages = {
        "MLflow": run,
        "Report": run and "report" in made and report_url(run),
        "Version": number and version_url(settings, number),
    }
    links = {name: url for name, url in pages.items() if url}

    lines = _subset_lines(made)
    if "evaluate" in made:
        lines += [f"Score: {line}" for line in made["evaluate"].summary["headline"].splitlines()]
    if "train" in made:
        lines += _model_lines(made)
    if "report" in made:
        lines.append(f"Report, as a file: {made['report'].path / REPORT}")
    lines += [f"{name}: {url}" for name, url in links.items()]
    return Outcome(lines=lines, links=links, name=settings.publish.name, version=number)


def _subset_lines(made: dict[str, Artifact]) -> list[str]:
    if "select" not in made:
        return []
    size = made["select"].summary["headline"].partition("\n")[0]  # the other lines can name pairs
    if "version" in made:
        return [f"Subset: {size}, versioned as {made['version'].summary['tag']}"]
    return [f"Subset: {size}, in {made['select'].path}", "It is not versioned: fill in Subset (version.name) for that"]


def _model_lines(made: dict[str, Artifact]) -> list[str]:
    if "publish" not in made:
        return [f"Model: {made['train'].path}; it is not registered, since tracking.enabled is false"]
    name, number = (made["publish"].summary[key] for key in ("name", "version"))
    if "evaluate" in made:
        advice = f"To promote it, start clipsieve_promote with the name {name} and the version {number}"
    else:
        advice = "It cannot be promoted without scores: run again with benchmarks filled in"
    return [f"Model: version {number} of {name}", advice]
