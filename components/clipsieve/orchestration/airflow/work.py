"""What each kind of task does when it runs."""

import os
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from airflow.providers.standard.operators.hitl import ApprovalOperator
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
    deployment = task.deployment
    if deployment.demo and typed.get("pool.path") == deployment.demo["pool.path"]:
        # On the demo's own pool, its settings take the place of params.yaml. Any other pool gets none of them.
        defaults = deployment.demo | flatten(deployment.defaults)
        deployment = deployment.model_copy(update={"params": Path(os.devnull), "defaults": defaults})
    stages = [stage for stage in STAGES if context["dag"].has_task(stage)]
    result = task.clipsieve(context, [*deployment.plan_command(stages), *(f"--form={line}" for line in lines)])
    task.mlflow_url = result["mlflow_url"]
    return result


def stage(task: Task, context: Context) -> dict[str, Any] | None:
    """A whole stage, one part of it, or one node of several that train together."""
    name, planned = task.task_id.removesuffix("_part"), context["ti"].xcom_pull("plan")
    task.mlflow_url = planned["mlflow_url"]
    command = ["stage", name, "-p", planned["params"]]
    if task.part is None:
        if planned["states"][name] == "off":
            raise AirflowSkipException(f"{name} has nothing to do with these settings")
        if planned["states"][name] == "cached":
            task.log.info("%s was done before this run", name)
            return {"cached": True}
        return task.clipsieve(context, command)[name]
    if STAGES[name].fans_out:
        task.clipsieve(context, [*command, f"--part={task.part}", f"--parts={planned['parts'][name]}"])
    else:
        meeting = Path(planned["params"]).with_name(f"{key_of(context['dag'].dag_id, context['run_id'])}.leader")
        size = [f"--nnodes={task.deployment.train_nodes}", f"--nproc-per-node={max(1, task.needs.gpus)}"]
        torchrun = ["-m", "clipsieve.orchestration.torchrun", str(meeting), str(task.part), *size]
        task.clipsieve(context, command, launcher=torchrun)
    return None


def promote(task: Task, context: Context) -> dict[str, Any]:
    """The task `check` only asks the gate."""
    if task.task_id == "check":
        options = ["--check", f"--version={read_version(context['params']['version'])}"]
    else:  # the version that was checked and approved, even if another has become the candidate since
        options = [f"--version={context['ti'].xcom_pull('check')['version']}"]
    typed = read_form(_form_lines(context, PROMOTE_FORM), flatten(task.deployment.fixed))
    settings = [*task.deployment.settings_arguments(), *set_arguments(typed)]
    decision = task.clipsieve(context, ["promote", "--json", *settings, *options])
    task.mlflow_url = decision["url"]
    task.log.info("%s", decision["summary"])
    if not decision["passed"]:
        context["ti"].xcom_push("refusal", decision["summary"])
        raise AirflowFailException(f"version {decision['version']} was refused: {'; '.join(decision['reasons'])}")
    return decision


class Approval(ApprovalOperator):
    """The step at which a person lets a promotion through, or says why not."""

    def execute(self, context: Context) -> None:
        if (context["dag_run"].conf or {}).get("approval") is False and not self.assigned_users:
            raise AirflowSkipException("no approval was asked for")
        decision = context["ti"].xcom_pull("check")
        self.subject = f"Make version {decision['version']} of {decision['name']} the champion?"
        self.body = textwrap.indent(decision["summary"], "    ")  # a code block, in which names are not Markdown
        super().execute(context)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        # By itself, a rejection skips what follows and the run ends as a success.
        if event.get("chosen_options") == [self.REJECT]:
            reason = (event["params_input"] or {}).get("reason") or "no reason was given"
            raise AirflowFailException(f"{event['responded_by_user']['name']} rejected the version: {reason}")
        return super().execute_complete(context, event)


def _form_lines(context: Context, form: Mapping[str, FormField]) -> list[str]:
    known, typed = list(context["dag"].params), context["params"]
    for key in context["dag_run"].conf or {}:  # Airflow itself accepts any key
        if key not in known:
            raise UserError(f"the form has no field {key}; {suggestion(key, known)}")
    return field_lines(form, typed) + (typed["overrides"] or [])
