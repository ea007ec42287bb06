"""Runs stages in this process. Every orchestrator comes through here, so they all share finished work."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tabulate import tabulate

from clipsieve.errors import UserError, redact
from clipsieve.progress import log
from clipsieve.registry.connection import tracking_uri
from clipsieve.registry.links import version_url
from clipsieve.stages.job import DEFINITIONS, Job
from clipsieve.store.artifacts import Summary
from clipsieve.store.in_use import in_use


@dataclass(frozen=True)
class StageResult:
    path: Path
    cached: bool
    seconds: float
    summary: Summary

    def for_json(self) -> dict[str, object]:
        return {"path": str(self.path), "cached": self.cached, "seconds": self.seconds}


def run_pipeline(job: Job, until: str | None = None) -> dict[str, StageResult]:
    plan = job.plan(until)
    if until and until not in plan:
        log.info("%s has nothing to do with these settings", until)
    check(job, plan)
    with in_use(job.store.workdir), job.tracked_run().running(plan):
        return {stage: run_stage(job, stage) for stage in plan}


def check(job: Job, stages: list[str]) -> None:
    """Fail now, not after hours of embedding, on whatever can be known to be wrong."""
    for stage in stages:
        DEFINITIONS[stage].check(job)
    job.decisions()
    try:
        job.store.workdir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"workdir {job.store.workdir} cannot be made ({error.strerror}); choose another") from None


def run_stage(job: Job, stage: str) -> StageResult:
    """Run one stage, unless it is done. The stages that it needs must have finished."""
    started = time.monotonic()
    cached = True

    def write(out: Path) -> Summary:
        nonlocal cached
        cached = False
        log.info("%s: started", stage)
        with _working_on(job, stage):
            return DEFINITIONS[stage].run(job.seen_by(stage), out)

    with in_use(job.store.workdir):
        artifact = job.store.make(stage, job.key(stage), write, partial(DEFINITIONS[stage].still_holds, job))
        job.finished[stage], seconds = artifact, time.monotonic() - started
        log.info("%s: %s", stage, "cached" if cached else f"done in {seconds:.1f} s")
        job.tracked_run().record(artifact)
    return StageResult(artifact.path, cached, seconds, artifact.summary)


def run_part(job: Job, stage: str, part: int, parts: int) -> None:
    """Do share `part` of `parts`, counted from 0. `run_stage` then gathers the shares and does any that are missing."""
    if not (do_share := DEFINITIONS[stage].run_part):
        raise UserError(f"{stage} does not run in parts; leave --part out")
    with in_use(job.store.workdir), _working_on(job, stage):
        do_share(job.seen_by(stage), part, parts)


@contextmanager
def _working_on(job: Job, stage: str) -> Iterator[None]:
    from clipsieve.hardware import announce_device, fast_arithmetic  # a cached run imports no torch

    announce_device(stage)
    job.inputs(stage)  # raises if one has not finished
    with fast_arithmetic(), job.tracked_run().working_on(stage):
        yield


def print_closing_table(job: Job, results: dict[str, StageResult]) -> None:
    """Each stage says its own result, in the `headline` of its summary. Plain text keeps paths whole for copying."""
    rows = []
    for stage, result in results.items():
        took = "cached" if result.cached else f"{result.seconds:.1f} s"
        lines = [*result.summary.get("headline", "").splitlines(), str(result.path)]
        rows.append((stage, took, lines[0]))
        rows += [("", "", line) for line in lines[1:]]
    if "train" in results and not job.is_on("evaluate"):
        rows.append(("evaluate", "off", "no benchmarks are set; set evaluate.path or evaluate.benchmarks"))
    if job.settings.tracking.enabled:
        first, *others = _mlflow_lines(job, results)
        rows += [("MLflow", "", first), *(("", "", line) for line in others)]
    if rows:
        alignment = ("left", "right", "left")
        print(tabulate(rows, tablefmt="plain", colalign=alignment, disable_numparse=True, preserve_whitespace=True))


def _mlflow_lines(job: Job, results: dict[str, StageResult]) -> list[str]:
    run, published = job.tracked_run(), results.get("publish")
    version = version_url(job.settings, published.summary["version"]) if published else None
    links = {"this run": run.url(), "the model": version, "all runs": run.experiment_url()}
    lines = [f"{label:11}{url}" for label, url in links.items() if url]
    return lines or [redact(tracking_uri(job.settings)), "`clipsieve up` shows it in a browser"]
