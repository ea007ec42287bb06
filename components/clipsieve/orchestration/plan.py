"""A run's first task. It checks the settings and says what is left to do, so that no GPU is held for nothing."""

import json
from collections.abc import Collection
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
    headlines: dict[str, str]  # of the cached stages, for which no command is run
    unchanged: bool  # a scheduled run found the pool as it was, and does nothing


def idle_plan() -> Plan:
    states: dict[str, State] = dict.fromkeys(STAGES, "off")
    parts = {name: 0 for name, stage in STAGES.items() if stage.fans_out}
    return Plan(params="", mlflow_url=None, states=states, parts=parts, headlines={}, unchanged=True)


def make_plan(job: Job, stages: Collection[str], most_parts: int) -> Plan:
    wanted = {need for stage in stages for need in job.plan(stage) if job.is_on(stage)}
    check(job, [stage for stage in STAGES if stage in wanted])
    job.tracked_run().expect([stage for stage in STAGES if stage in wanted])
    states: dict[str, State] = {stage: "due" if stage in wanted else "off" for stage in STAGES}
    parts, headlines = {}, {}
    for name, stage in STAGES.items():
        # A light stage is always due: it is cheap to ask, and a tag or an alias can move before its turn comes.
        if name in wanted and stage.gpu and job.find(name):
            headlines[name] = run_stage(job, name).summary.get("headline", "")  # only records it in this run
            states[name] = "cached"
        if stage.fans_out:
            count = min(most_parts, DEFINITIONS[name].pieces(job)) if states[name] == "due" else 0
            parts[name] = count if count > 1 else 0
        log.info("%s: %s", name, f"{states[name]}, in {parts[name]} parts" if parts.get(name) else states[name])
    if "publish" in wanted and "evaluate" not in wanted:
        log.warning("no benchmarks are set, so the model will have no scores and cannot be promoted")
    run = job.tracked_run()
    if job.settings.tracking.enabled:
        run.mlflow_id()  # starts it, so that there is a page to link to

    # Later tasks read this file, so they see no typed text and no edit that is made to params.yaml meanwhile.
    text = json.dumps(job.settled_settings().model_dump(mode="json", exclude_unset=True), ensure_ascii=False, indent=1)
    params = job.store.workdir / "plans" / f"{key_of(text)}.yaml"
    params.parent.mkdir(mode=0o700, exist_ok=True)  # a URL can hold a login
    write_whole(params, text)
    return Plan(
        params=str(params), mlflow_url=run.url(), states=states, parts=parts, headlines=headlines, unchanged=False
    )
