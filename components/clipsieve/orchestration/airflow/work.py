"""What each kind of task does when it runs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from clipsieve.errors import UserError, suggestion
from clipsieve.orchestration.airflow.task import Task
from clipsieve.orchestration.deployment import set_arguments
from clipsieve.orchestration.form import PROMOTE_FORM, RUN_FORM, FormField, field_lines, read_form, read_version
from clipsieve.settings.load import flatten
from clipsieve.stages.graph import STAGES
from clipsieve.store.artifacts import key_of


def plan(task: Task, context: Context) -> dict[str, Any]:
    lines = _form_lines(context, RUN_FORM)
    typed = read_form(lines, flatten(task.deployment.fixed))  # a mistake fails here, without waiting for a pod
    deployment = task.deployment.for_pool(typed.get("pool.path"))
    stages = [stage for stage in STAGES if context["dag"].has_task(stage)]
    result = task.clipsieve(context, [*deployment.plan_command(stages), *(f"--form={line}" for line in lines)])
    task.mlflow_url = result["mlflow_url"]
    return result


def stage(task: Task, context: Context) -> dict[str, Any]:
    name, planned = _planned(task, context)
    if planned["states"][name] == "off":
        raise AirflowSkipException(f"{name} has nothing to do with these settings")
    if planned["states"][name] == "cached":
        task.log.info("%s was done before this run", name)
        return {"cached": True}
    return task.clipsieve(context, ["stage", name, "-p", planned["params"]])[name]


def part(task: Task, context: Context) -> None:
    name, planned = _planned(task, context)
    share = [f"--part={task.part}", f"--parts={planned['parts'][name]}"]
    task.clipsieve(context, ["stage", name, "-p", planned["params"], *share])


def node(task: Task, context: Context) -> None:
    """One node of several that train together."""
    name, planned = _planned(task, context)
    meeting = Path(planned["params"]).with_name(f"{key_of(context['dag'].dag_id, context['run_id'])}.leader")
    size = [f"--nnodes={task.deployment.train_nodes}", f"--nproc-per-node={max(1, task.needs.gpus)}"]
    torchrun = ["-m", "clipsieve.orchestration.torchrun", str(meeting), str(task.part), *size]
    task.clipsieve(context, ["stage", name, "-p", planned["params"]], launcher=torchrun)


def check_candidate(task: Task, context: Context) -> dict[str, Any]:
    return _promote(task, context, ["--check", f"--version={read_version(context['params']['version'])}"])


def promote(task: Task, context: Context) -> dict[str, Any]:
    """The version that was checked and approved, even if another has become the candidate since."""
    return _promote(task, context, [f"--version={context['ti'].xcom_pull('check')['version']}"])


def _promote(task: Task, context: Context, options: list[str]) -> dict[str, Any]:
    typed = read_form(_form_lines(context, PROMOTE_FORM), flatten(task.deployment.fixed))
    settings = [*task.deployment.settings_arguments(), *set_arguments(typed)]
    decision = task.clipsieve(context, ["promote", "--json", *settings, *options])
    task.mlflow_url = decision["url"]
    task.log.info("%s", decision["summary"])
    if not decision["passed"]:
        context["ti"].xcom_push("refusal", decision["summary"])
        raise AirflowFailException(f"version {decision['version']} was refused: {'; '.join(decision['reasons'])}")
    return decision


def _planned(task: Task, context: Context) -> tuple[str, dict[str, Any]]:
    """The task's stage, and the run's plan."""
    planned = context["ti"].xcom_pull("plan")
    task.mlflow_url = planned["mlflow_url"]
    return task.task_id.removesuffix("_part"), planned


def _form_lines(context: Context, form: Mapping[str, FormField]) -> list[str]:
    known, typed = list(context["dag"].params), context["params"]
    for key in context["dag_run"].conf or {}:  # Airflow itself accepts any key
        if key not in known:
            raise UserError(f"the form has no field {key}; {suggestion(key, known)}")
    return field_lines(form, typed) + (typed["overrides"] or [])
