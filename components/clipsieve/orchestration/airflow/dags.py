"""The three DAGs, rendered from the graph of stages."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, BaseOperator, Param, TriggerRule, task

from clipsieve.orchestration.airflow import work
from clipsieve.orchestration.airflow.approval import Approval
from clipsieve.orchestration.airflow.params import form_params, number_schema
from clipsieve.orchestration.airflow.task import LocalTask, Task
from clipsieve.orchestration.deployment import PIPELINES, Deployment, Needs, load_deployment
from clipsieve.orchestration.form import PROMOTE_FORM, RUN_FORM
from clipsieve.stages.graph import STAGES


def build_dags(deployment: Deployment | None = None) -> list[DAG]:
    """Curate, adapt and promote."""
    deployment = deployment or load_deployment()
    return [*(_stages_dag(name, deployment) for name in PIPELINES), _promote_dag(deployment)]


def _stages_dag(name: str, deployment: Deployment) -> DAG:
    pipeline = PIPELINES[name]
    deployment = deployment.fixing(pipeline.fixed)
    with _dag(name, pipeline.about, form_params(RUN_FORM, deployment)) as dag:
        plan = _operator(deployment)(task_id="plan", **_options(work.plan, deployment, deployment.needs("plan")))
        ends: dict[str, BaseOperator] = {}
        for stage in pipeline.stages:
            start, ends[stage] = _stage_tasks(stage, deployment, plan)
            start.set_upstream([ends[need] for need in STAGES[stage].needs if need in ends] or plan)
    return dag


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
    options = _options(work.node if nodes else work.part, deployment, needs)
    operator.partial(task_id=f"{stage}_part", **options).expand(part=numbers) >> last
    return numbers.operator, last


def _promote_dag(deployment: Deployment) -> DAG:
    version = number_schema({"type": "integer", "minimum": 1}, examples=("candidate",))
    params = form_params(
        PROMOTE_FORM,
        deployment,
        version=Param(None, title="Version", description="A number. Empty: the candidate.", **version),
        approval=Param(True, type="boolean", title="Approval", description="Wait for a person to approve."),
    )
    operator, needs = _operator(deployment), deployment.needs("promote")
    with _dag("promote", "Make a registered version the champion, if it is better", params) as dag:
        check = operator(task_id="check", **_options(work.check_candidate, deployment, needs))
        promote = operator(task_id="promote", **_options(work.promote, deployment, needs))
        reason = Param(None, type=["null", "string"], title="Reason", description="Kept with the run.")
        check >> Approval(task_id="approve", subject="Promote?", params={"reason": reason}) >> promote
    return dag


def _dag(name: str, about: str, params: dict[str, Any]) -> DAG:
    return DAG(
        f"clipsieve_{name}",
        description=about,
        params=params,
        tags={"clipsieve"},
        is_paused_upon_creation=False,  # it has no schedule, and a run that is triggered while paused only waits
        default_args={"trigger_rule": TriggerRule.NONE_FAILED},  # a stage that is off is skipped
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
