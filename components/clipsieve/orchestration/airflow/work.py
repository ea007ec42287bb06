"""What each kind of task does when it runs."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from clipsieve.errors import UserError, suggestion
from clipsieve.orchestration import torchrun
from clipsieve.orchestration.airflow.approval import Answer, decision_to_act_on, given_answer, is_approval_wanted
from clipsieve.orchestration.airflow.links import show_links
from clipsieve.orchestration.airflow.task import Task
from clipsieve.orchestration.deployment import Deployment, set_arguments
from clipsieve.orchestration.form import PROMOTE_FORM, RUN_FORM, FormField, field_lines, read_form, read_version
from clipsieve.settings.load import flatten
from clipsieve.stages.graph import STAGES
from clipsieve.store.artifacts import key_of

# A refusal advises the command line's options.
IN_THE_FORM = {
    "add --evaluate-champion": "switch on Evaluate champion in clipsieve_promote's form",
    "name it with --version": "set the form's Version to",
}


def plan(task: Task, context: Context, *options: str) -> dict[str, Any]:
    lines = _form_lines(context, RUN_FORM)
    typed = read_form(lines, flatten(task.deployment.fixed))  # a mistake fails here, without waiting for a pod
    command = _with_demo(task.deployment, typed, "pool.path").plan_command(_stages(context))
    planned = task.clipsieve(context, [*command, *options, *(f"--form={line}" for line in lines)])
    _link_to_run(task, context, planned)
    return planned


def plan_refresh(task: Task, context: Context) -> dict[str, Any]:
    return plan(task, context, "--refresh")


def stage(task: Task, context: Context) -> dict[str, Any] | None:
    """A whole stage, one part of it, or one node of several that train together."""
    name, planned = task.task_id.removesuffix("_part"), _planned(context)
    _link_to_run(task, context, planned)
    command = ["stage", name, "-p", planned["params"]]
    if task.part is None:
        if planned["states"][name] == "off":
            raise AirflowSkipException(f"{name} has nothing to do with these settings")
        if planned["states"][name] == "cached":
            for line in ("done before this run", *planned.get("headlines", {}).get(name, "").splitlines()):
                task.log.info("%s: %s", name, line)
            return {"cached": True}
        return task.clipsieve(context, command)[name]
    if STAGES[name].fans_out:
        task.clipsieve(context, [*command, f"--part={task.part}", f"--parts={planned['parts'][name]}"])
    else:
        meeting = Path(planned["params"]).with_name(f"{key_of(context['dag'].dag_id, context['run_id'])}.leader")
        launcher = torchrun.launcher(str(meeting), str(task.part), task.deployment.train_nodes, task.needs.gpus)
        task.clipsieve(context, command, launcher=launcher)
    return None


def summary(task: Task, context: Context) -> dict[str, Any]:
    planned = _planned(context)
    due = [stage for stage, state in planned["states"].items() if state != "off"]
    outcome = task.clipsieve(context, ["summary", *due, "-p", planned["params"]])
    show_links(task, context, outcome["links"])
    return outcome


def check(task: Task, context: Context) -> dict[str, Any]:
    """Only asks the gate: about the form's version, or about the one that this run registered."""
    if context["dag"].has_task("summary"):
        _planned(context)
        version = context["ti"].xcom_pull("summary")["version"]
    else:
        version = read_version(context["params"]["version"])
    return _judged(task, context, ["--check", f"--version={version}"])


def promote(task: Task, context: Context) -> dict[str, Any]:
    """The version that was checked and approved, even if another has become the candidate since."""
    checked, answer = decision_to_act_on(context), given_answer(context)
    options = _naming(checked)
    if task.deployment.approvers or is_approval_wanted(context):
        # The state of `approve` proves nothing: it can be marked as a success, and `check` can be run again alone.
        version = checked["name"], checked["version"]
        if not (answer and answer["approved"] and (answer["name"], answer["version"]) == version):
            raise UserError(f"nobody has approved version {checked['version']}; clear the task `approve` to ask")
        options += _review_options(answer)
    return _judged(task, context, options)


def record_rejection(task: Task, context: Context) -> dict[str, Any]:
    if not (answer := given_answer(context)) or answer["approved"]:
        raise AirflowSkipException("nobody rejected the version")
    return _ask_registry(task, context, ["--reject", *_naming(answer), *_review_options(answer)])


def _judged(task: Task, context: Context, options: list[str]) -> dict[str, Any]:
    evaluate = ["--evaluate-champion"] if context["params"].get("evaluate_champion") else []
    decision = _ask_registry(task, context, [*evaluate, *options])
    for limit in decision["limits"]:
        task.log.info("Limit: %s", limit)
    if not decision["passed"]:
        context["ti"].xcom_push("refusal", decision["summary"])
        reasons = "; ".join(decision["reasons"])
        for option, field in IN_THE_FORM.items():
            reasons = reasons.replace(option, field)
        raise AirflowFailException(f"version {decision['version']} was refused: {reasons}")
    return decision


def _ask_registry(task: Task, context: Context, options: list[str]) -> dict[str, Any]:
    if context["dag"].has_task("plan"):
        settings = ["-p", _planned(context)["params"]]
    else:
        typed = read_form(_form_lines(context, PROMOTE_FORM), flatten(task.deployment.fixed))
        settings = [*_with_demo(task.deployment, typed, "publish.name").settings_arguments(), *set_arguments(typed)]
    decision = task.clipsieve(context, ["promote", "--json", *settings, *options])
    show_links(task, context, {"MLflow": decision["url"]})
    for line in (*decision["summary"].splitlines(), *filter(None, [decision["url"]])):
        task.log.info("%s", line)
    return decision


def _naming(shown: Mapping[str, Any]) -> list[str]:
    """The model too, since params.yaml may name another by the time that someone answers."""
    return [*set_arguments({"publish.name": shown["name"]}), f"--version={shown['version']}"]


def _review_options(answer: Answer) -> list[str]:
    return [f"--reviewer={answer['reviewer']}", f"--reason={answer['reason']}"]


def _planned(context: Context) -> dict[str, Any]:
    planned = context["ti"].xcom_pull("plan")
    if planned.get("unchanged"):
        raise AirflowSkipException("the pool has not changed")
    return planned


def _link_to_run(task: Task, context: Context, planned: Mapping[str, Any]) -> None:
    if url := planned["mlflow_url"]:
        show_links(task, context, {"MLflow": url})
        task.log.info("This run in MLflow: %s", url)


def _with_demo(deployment: Deployment, typed: Mapping[str, object], key: str) -> Deployment:
    """For the demo's own pool or model, its settings take the place of params.yaml. Any other gets none of them."""
    if not (deployment.demo and typed.get(key) == deployment.demo[key]):
        return deployment
    defaults = deployment.demo | flatten(deployment.defaults)
    return deployment.model_copy(update={"params": Path(os.devnull), "defaults": defaults})


def _stages(context: Context) -> list[str]:
    return [stage for stage in STAGES if context["dag"].has_task(stage)]


def _form_lines(context: Context, form: Mapping[str, FormField]) -> list[str]:
    known, typed = list(context["dag"].params), context["params"]
    for key in context["dag_run"].conf or {}:  # Airflow itself accepts any key
        if key not in known:
            raise UserError(f"the form has no field {key}; {suggestion(key, known)}")
    return field_lines(form, typed) + (typed["overrides"] or [])
