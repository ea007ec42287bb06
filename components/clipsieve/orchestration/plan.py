"""A run's first task. It checks the settings and says what is left to do, so that no GPU is held for nothing."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Literal, TypedDict

from clipsieve.progress import log
from clipsieve.stages.graph import STAGES
from clipsieve.stages.job import DEFINITIONS, Job
from clipsieve.stages.runner import check, run_stage
from clipsieve.store.artifacts import key_of, write_whole

State = Literal["off", "cached", "due"]


class Plan(TypedDict):
    params: str  # the run's settings, for `clipsieve stage -p`
    mlflow_url: str | None
    states: dict[str, State]
    parts: dict[str, int]  # 0 where the stage is better done whole


def make_plan(job: Job, stages: Collection[str], most_parts: int) -> Plan:
    wanted = {need for stage in stages for need in job.plan(stage) if job.is_on(stage)}
    check(job, [stage for stage in STAGES if stage in wanted])
    states: dict[str, State] = {stage: _state(job, stage) if stage in wanted else "off" for stage in STAGES}
    parts = {}
    for stage, state in states.items():
        if STAGES[stage].fans_out:
            count = min(most_parts, DEFINITIONS[stage].pieces(job)) if state == "due" else 0
            parts[stage] = count if count > 1 else 0
        log.info("%s: %s", stage, f"{state}, in {parts[stage]} parts" if parts.get(stage) else state)
    run = job.tracked_run()
    if job.settings.tracking.enabled:
        run.mlflow_id()  # starts it, so that there is a page to link to
    return Plan(params=str(_freeze_settings(job)), mlflow_url=run.url(), states=states, parts=parts)


def _state(job: Job, stage: str) -> State:
    """A light stage is always due: it is cheap to ask, and a tag or an alias can move before its turn comes."""
    if not (STAGES[stage].gpu and job.find(stage)):
        return "due"
    run_stage(job, stage)  # only records it in this run
    return "cached"


def _freeze_settings(job: Job) -> Path:
    """Later tasks read this file, so they see no typed text and no edit that is made to params.yaml meanwhile."""
    text = json.dumps(job.settings.model_dump(mode="json", exclude_unset=True), ensure_ascii=False, indent=1)
    folder = job.store.workdir / "plans"
    folder.mkdir(mode=0o700, exist_ok=True)  # a URL can hold a login
    path = folder / f"{key_of(text)}.yaml"
    write_whole(path, text)
    return path
