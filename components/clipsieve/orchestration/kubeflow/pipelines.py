"""The pipelines, rendered from the graph of stages."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

from kfp import dsl

from clipsieve.orchestration import torchrun
from clipsieve.orchestration.deployment import PIPELINES, Deployment, Pipeline
from clipsieve.orchestration.form import (
    ABOUT_EVALUATE_CHAMPION,
    ABOUT_VERSION,
    PROMOTE_FORM,
    FormField,
    prefilled,
    run_form,
)
from clipsieve.orchestration.kubeflow import step
from clipsieve.orchestration.kubeflow.containers import AFTER_ANY_FAILURE, IF_THE_POD_IS_LOST, container_task, typed
from clipsieve.settings.load import flatten
from clipsieve.stages.graph import STAGES

Parameters = dict[str, tuple[str, str]]  # each one's default and description

REFRESH = Pipeline("When the pool has changed: extend the subset, train, and check the new version", list(STAGES))
OVERRIDES = {"overrides": ("", 'Any other settings: KEY=VALUE, or several as ["KEY=VALUE", "KEY=VALUE"].')}
PROMOTION = {
    "version": ("", ABOUT_VERSION),
    "decision": ("check", "check shows the verdict. Then run this again with the version, and approve or reject."),
    "reviewer": ("", "Who approves or rejects it."),
    "reason": ("", "Kept on the version in MLflow."),
    "evaluate_champion": ("false", f"true or false. {ABOUT_EVALUATE_CHAMPION}"),
}


def build_pipeline(name: str, deployment: Deployment) -> Any:
    if name == "promote":
        return _promote_pipeline(deployment)
    refreshes = name == "refresh"
    pipeline = REFRESH if refreshes else PIPELINES[name]
    deployment, stages = deployment.fixing(pipeline.fixed), pipeline.stages
    components = {stage: _stage_pipeline(stage, deployment) for stage in stages}
    wiring = {stage: _stage_inputs(stage, deployment) for stage in stages}

    def graph(**form: Any) -> None:
        outputs = {"pool_state": str} | dict(output for inputs in wiring.values() for output in inputs.values())
        command = deployment.plan_command(stages) + ["--refresh"] * refreshes
        plan = _step_task("plan", deployment, command, form, outputs)
        done: dict[str, dsl.PipelineTask] = {}
        for stage in stages:
            inputs = {name: plan.outputs[output] for name, (output, _) in wiring[stage].items()}
            earlier = [done[need] for need in STAGES[stage].needs if need in done]
            done[stage] = components[stage](**inputs).after(*earlier).set_caching_options(False)

        with dsl.If(plan.outputs["pool_state"] == "changed") if refreshes else nullcontext():
            given, results = {"params": plan.outputs["params"]}, {"version": str, "summary": str}
            summary = _step_task("summary", deployment, ["summary", *stages], given, results).after(*done.values())
            if refreshes:
                _step_task("check", deployment, ["promote"], given | {"version": summary.outputs["version"]})

    fields = {} if refreshes else _parameters(run_form(stages), deployment)
    return _pipeline(graph, name, pipeline.about, fields | OVERRIDES)


def drop_retry_policies(pipeline: Any) -> None:
    """Backends before 2.18 refuse a file that names one. The number of retries and their delay stay."""
    spec = pipeline.pipeline_spec
    for component in (spec.root, *spec.components.values()):
        for task in component.dag.tasks.values():
            if task.HasField("retry_policy"):
                task.retry_policy.ClearField("policy")


def _promote_pipeline(deployment: Deployment) -> Any:
    """Kubeflow has no step that waits for a person, so the answer is a run of its own."""

    def graph(**form: Any) -> None:
        command = ["promote", *deployment.settings_arguments(), *deployment.fixed_arguments()]
        _step_task("promote", deployment, command, form)

    about = "Make a registered version the champion, if it is better"
    return _pipeline(graph, "promote", about, PROMOTION | _parameters(PROMOTE_FORM, deployment) | OVERRIDES)


def _pipeline(graph: Callable, name: str, about: str, parameters: Parameters) -> Any:
    graph.__doc__ = f"{about}\n\nArgs:\n" + "".join(f"    {key}: {text}\n" for key, (_, text) in parameters.items())
    defaults = {key: default for key, (default, _) in parameters.items()}
    return dsl.pipeline(typed(graph, f"clipsieve_{name}", dict.fromkeys(parameters, str), defaults))


def _parameters(form: Mapping[str, FormField], deployment: Deployment) -> Parameters:
    defaults = flatten(deployment.defaults)
    return {name: (prefilled(field, defaults), field.about) for name, field in form.items()}


def _step_task(
    name: str, deployment: Deployment, command: list[str], inputs: Mapping[str, Any], outputs: Mapping[str, Any] = {}
) -> dsl.PipelineTask:
    def arguments(**placeholders: Any) -> list[Any]:
        labels = {key: key for key in inputs} | {key: step.OUTPUT + key for key in outputs}
        fields = [word for key, label in labels.items() for word in (label, placeholders[key])]
        return ["-m", step.__name__, *command, step.FIELDS, *fields]

    # Wrong input and a refusal are the usual failures of the other two, and a retry would only repeat them.
    retried = AFTER_ANY_FAILURE if command[0] == "summary" else IF_THE_POD_IS_LOST
    needs = deployment.needs("promote" if command[0] == "promote" else "plan")
    return container_task(name, deployment, needs, arguments, inputs, outputs, retried)


def _stage_inputs(stage: str, deployment: Deployment) -> dict[str, tuple[str, Any]]:
    """Each input of a stage, with the plan's output that feeds it and its type."""
    inputs: dict[str, tuple[str, Any]] = {"params": ("params", str), "state": (f"{stage}_state", str)}
    if STAGES[stage].fans_out:
        inputs |= {"count": (f"{stage}_count", str), "parts": (f"{stage}_parts", list[str])}
    elif stage == "train" and deployment.train_nodes > 1:
        inputs["meeting"] = ("meeting", str)
    return inputs


def _stage_pipeline(stage: str, deployment: Deployment) -> Any:
    """A pipeline of its own, since Kubeflow lets no task wait for one that is inside a condition."""
    needs = deployment.needs(stage)

    def whole(params: Any) -> list[Any]:
        return ["-m", "clipsieve", "stage", stage, "-p", params]

    def share(params: Any, part: Any, count: Any) -> list[Any]:
        return [*whole(params), "--part", part, "--parts", count]

    def node(params: Any, part: Any, meeting: Any) -> list[Any]:
        return [*torchrun.launcher(meeting, part, deployment.train_nodes, needs.gpus), *whole(params)]

    def each(parts: Any, arguments: Callable, **inputs: Any) -> dsl.PipelineTask:
        with dsl.ParallelFor(parts) as part:
            return container_task(f"{stage}_part", deployment, needs, arguments, inputs | {"part": part})

    def graph(params: Any, state: Any, count: Any = None, parts: Any = None, meeting: Any = None) -> None:
        with dsl.If(state == "due"):
            if meeting is not None:  # the nodes leave nothing to gather
                each([str(number) for number in range(deployment.train_nodes)], node, params=params, meeting=meeting)
                return
            # The backend wraps a loop in a DAG, which succeeds if the loop is empty. So the stage then runs whole.
            shares = [each(parts, share, params=params, count=count)] if parts is not None else []
            container_task(stage, deployment, needs, whole, {"params": params}).after(*shares)

    types = {name: kind for name, (_, kind) in _stage_inputs(stage, deployment).items()}
    return dsl.pipeline(typed(graph, f"{stage}_stage", types))
