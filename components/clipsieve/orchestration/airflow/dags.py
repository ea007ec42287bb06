"""The DAGs, rendered from the graph of stages."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, BaseOperator, TriggerRule, task

from clipsieve.orchestration.airflow import work
from clipsieve.orchestration.airflow.approval import approval_task
from clipsieve.orchestration.airflow.links import Link
from clipsieve.orchestration.airflow.params import overrides_param, promote_params, run_params
from clipsieve.orchestration.airflow.task import LocalTask, Task
from clipsieve.orchestration.deployment import PIPELINES, Deployment, Needs, load_deployment
from clipsieve.stages.graph import STAGES

ABOUT_REFRESH = "When the pool has changed: extend the subset, train, and ask for approval"


def build_dags(deployment: Deployment | None = None) -> list[DAG]:
    """Curate, adapt and promote, and refresh if the deployment has a schedule."""
    deployment = deployment or load_deployment()
    dags = []
    for name, pipeline in PIPELINES.items():
        fixed = deployment.fixing(pipeline.fixed)
        with _dag(name, pipeline.about, run_params(pipeline.stages, fixed)) as dag:
            _run_tasks(work.plan, pipeline.stages, fixed)
        dags.append(dag)
    with _dag("promote", "Make a registered version the champion, if it is better", promote_params(deployment)) as dag:
        _promotion_tasks(deployment)
    dags.append(dag)
    if deployment.schedule:
        # One run at a time, so that a version that awaits approval is not buried under later ones.
        timing = {"schedule": deployment.schedule, "catchup": False, "max_active_runs": 1}
        with _dag("refresh", ABOUT_REFRESH, overrides_param(), **timing) as dag:
            _run_tasks(work.plan_refresh, STAGES, deployment) >> _promotion_tasks(deployment)
        dags.append(dag)
    return dags


def _run_tasks(planning: Callable, stages: Iterable[str], deployment: Deployment) -> Task:
    """The plan, the stages and the summary, which is returned."""
    operator, needs = _operator(deployment), deployment.needs("plan")
    plan = operator(task_id="plan", **_options(planning, deployment, needs))
    ends: dict[str, BaseOperator] = {}
    for stage in stages:
        start, ends[stage] = _stage_tasks(stage, deployment, plan)
        start.set_upstream([ends[need] for need in STAGES[stage].needs if need in ends] or plan)
    summary = operator(task_id="summary", **_options(work.summary, deployment, needs))
    summary.operator_extra_links = tuple(map(Link, ("MLflow", "Report", "Version")))
    summary.set_upstream([end for end in ends.values() if not end.downstream_task_ids])
    return summary


def _stage_tasks(stage: str, deployment: Deployment, plan: Task) -> tuple[BaseOperator, BaseOperator]:
    """The first and the last task of a stage: STAGE_split, STAGE_part many times and STAGE, or STAGE alone."""
    operator, needs = _operator(deployment), deployment.needs(stage)
    nodes = deployment.train_nodes if stage == "train" and deployment.train_nodes > 1 else None
    last_needs = deployment.light if nodes else needs  # the nodes leave nothing to gather
    last = operator(task_id=stage, doc_md=STAGES[stage].about, **_options(work.stage, deployment, last_needs))
    if not (STAGES[stage].fans_out or nodes):
        return last, last

    @task(task_id=f"{stage}_split", retries=needs.retries)
    def split(ti: Any = None) -> list[int]:
        planned = ti.xcom_pull(plan.task_id)
        return list(range(nodes or planned["parts"][stage])) if planned["states"][stage] == "due" else []

    numbers: Any = split()
    operator.partial(task_id=f"{stage}_part", **_options(work.stage, deployment, needs)).expand(part=numbers) >> last
    return numbers.operator, last


def _promotion_tasks(deployment: Deployment) -> Task:
    """The check, which is returned, the approval, and what follows either answer."""

    def step(does: Callable, **options: Any) -> Task:
        options |= _options(does, deployment, deployment.needs("promote"))
        return _operator(deployment)(task_id=does.__name__, **options)

    check, approve = step(work.check), approval_task(deployment.approvers)
    check >> approve >> [step(work.promote), step(work.record_rejection, trigger_rule=TriggerRule.ONE_FAILED)]
    return check


def _dag(name: str, about: str, params: dict[str, Any], **timing: Any) -> DAG:
    return DAG(
        f"clipsieve_{name}",
        description=about,
        params=params,
        tags={"clipsieve"},
        is_paused_upon_creation=False,  # a run that is triggered while it is paused only waits
        default_args={"trigger_rule": TriggerRule.NONE_FAILED},  # a stage that is off is skipped
        **timing,
    )


def _operator(deployment: Deployment) -> type[Task]:
    if deployment.runner == "local":
        return LocalTask
    from clipsieve.orchestration.airflow.pod_task import PodTask

    return PodTask


def _options(does: Callable, deployment: Deployment, needs: Needs) -> dict[str, Any]:
    return {
        "work": does,
        "deployment": deployment,
        "needs": needs,
        "retries": needs.retries,
        "retry_delay": timedelta(seconds=deployment.retry_delay_seconds),
        "execution_timeout": timedelta(minutes=needs.timeout_minutes),
    }
