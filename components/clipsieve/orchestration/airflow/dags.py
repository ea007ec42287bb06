"""The three DAGs, rendered from the graph of stages, and their forms as Airflow shows and checks them."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, BaseOperator, Param, TriggerRule, task
from pydantic import TypeAdapter

from clipsieve.orchestration.airflow import work
from clipsieve.orchestration.airflow.task import LocalTask, Task
from clipsieve.orchestration.deployment import PIPELINES, Deployment, Needs, load_deployment
from clipsieve.orchestration.form import ABOUT_OVERRIDES, PROMOTE_FORM, FormField, prefilled, run_form
from clipsieve.settings.load import flatten, setting_fields
from clipsieve.stages.graph import STAGES


def build_dags(deployment: Deployment | None = None) -> list[DAG]:
    """Curate, adapt and promote."""
    deployment = deployment or load_deployment()
    dags = []
    for name, pipeline in PIPELINES.items():
        fixed = deployment.fixing(pipeline.fixed)
        with _dag(name, pipeline.about, _form_params(run_form(pipeline.stages), fixed)) as dag:
            plan = _operator(fixed)(task_id="plan", **_options(work.plan, fixed, fixed.needs("plan")))
            ends: dict[str, BaseOperator] = {}
            for stage in pipeline.stages:
                start, ends[stage] = _stage_tasks(stage, fixed, plan)
                start.set_upstream([ends[need] for need in STAGES[stage].needs if need in ends] or plan)
        dags.append(dag)
    return [*dags, _promote_dag(deployment)]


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


def _promote_dag(deployment: Deployment) -> DAG:
    version = _number_schema({"type": "integer", "minimum": 1}, examples=("candidate",))
    own = {"version": Param(None, title="Version", description="A number. Empty: the candidate.", **version)}
    if not deployment.approvers:
        own["approval"] = Param(True, type="boolean", title="Approval", description="Wait for a person to approve.")
    params = _form_params(PROMOTE_FORM, deployment, **own)
    operator, needs = _operator(deployment), deployment.needs("promote")
    with _dag("promote", "Make a registered version the champion, if it is better", params) as dag:
        check = operator(task_id="check", **_options(work.promote, deployment, needs))
        promote = operator(task_id="promote", **_options(work.promote, deployment, needs))
        reason = Param(None, type=["null", "string"], title="Reason", description="Kept with the run.")
        approvers: Any = [{"id": user, "name": user} for user in deployment.approvers] or None
        approve = work.Approval(
            task_id="approve", subject="Promote?", params={"reason": reason}, assigned_users=approvers
        )
        check >> approve >> promote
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


def _form_params(form: Mapping[str, FormField], deployment: Deployment, **others: Param) -> dict[str, Any]:
    """Each field has its setting's limits. Left empty, it leaves the setting as it is.

    Every value is typed into a plain text box, since the other widgets change it without a word: the number box clamps
    it and drops keystrokes, and the drop-down forgets what was typed but not picked. The browser picks the text box
    when the first type is `string` and there are `examples`. It never reads `anyOf`, so the server's limits go there.
    """
    settings, defaults = dict(setting_fields()), flatten(deployment.defaults)
    if deployment.demo:
        defaults["pool.path"] = deployment.demo["pool.path"]
    params = {}
    for name, field in form.items():
        setting = settings[field.setting]
        limits = TypeAdapter(setting.rebuild_annotation()).json_schema()
        if field.examples:
            schema = _number_schema(limits, field.examples)
        elif choices := list(field.choices):
            schema = {"type": ["null", "string"], "anyOf": [{"type": "null"}, {"enum": choices}], "examples": choices}
        else:
            schema = {"type": ["null", "string"]}
        usual = f" Unless the settings say otherwise: {setting.default}." if setting.default else ""
        text = prefilled(field, defaults) or None
        params[name] = Param(text, title=name.replace("_", " ").capitalize(), description=field.about + usual, **schema)
    overrides = Param(
        None, type=["null", "array"], items={"type": "string"}, title="Overrides", description_md=ABOUT_OVERRIDES
    )
    return params | others | {"overrides": overrides}


def _number_schema(limits: Mapping[str, Any], examples: tuple[str, ...]) -> dict[str, Any]:
    """Text from the browser, which the first task reads, or a number from the API."""
    return {
        "type": ["null", "string", "number"],
        "anyOf": [{"type": ["null", "string"]}, limits],
        "examples": list(examples),
    }
