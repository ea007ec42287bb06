"""The graph as a Kubeflow pipeline of container components.

A placeholder is always a whole argument and stands for text. Versions of the open-source backend differ on all else:
they leave `ConcatPlaceholder` unresolved, drop the text around a placeholder, or turn a number into nothing.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from kfp import dsl, kubernetes

from clipsieve.orchestration.deployment import GPU_RESOURCE, PIPELINES, USER_ID, Deployment
from clipsieve.orchestration.form import ABOUT_OVERRIDES, RUN_FORM, prefilled
from clipsieve.settings.load import flatten
from clipsieve.stages.graph import STAGES


def build_pipeline(name: str, deployment: Deployment) -> Any:
    deployment = deployment.fixing(PIPELINES[name].fixed)
    stages, defaults = PIPELINES[name].stages, flatten(deployment.defaults)
    components = {stage: _stage_pipeline(stage, deployment) for stage in stages}
    texts = {name: prefilled(field, defaults) for name, field in RUN_FORM.items()} | {"overrides": ""}
    outputs = {output: dsl.OutputPath(kind) for stage in stages for output, kind in _stage_inputs(stage).values()}

    def plan_container(**given: Any) -> dsl.ContainerSpec:
        form = [argument for name in texts for argument in (name, given[name])]
        files = [argument for output in outputs for argument in ("--output", output, given[output])]
        return _container(deployment, *deployment.plan_command(stages), *files, "--fields", *form)

    def graph(**form: Any) -> None:
        component = dsl.container_component(_typed(plan_container, "plan", dict.fromkeys(texts, str) | outputs))
        plan = _placed(component(**form), "plan", deployment)
        done: dict[str, dsl.PipelineTask] = {}
        for stage in stages:
            inputs = {name: plan.outputs[output] for name, (output, _) in _stage_inputs(stage).items()}
            earlier = [done[need] for need in STAGES[stage].needs if need in done]
            done[stage] = components[stage](**inputs).after(*earlier).set_caching_options(False)

    about = {name: field.about for name, field in RUN_FORM.items()} | {"overrides": ABOUT_OVERRIDES}
    graph.__doc__ = f"{PIPELINES[name].about}\n\nArgs:\n" + "".join(f"    {key}: {about[key]}\n" for key in about)
    return dsl.pipeline(_typed(graph, f"clipsieve_{name}", dict.fromkeys(texts, str), texts))


def _stage_inputs(stage: str) -> dict[str, tuple[str, Any]]:
    """Each input of a stage, with the plan's output that feeds it and its type."""
    inputs: dict[str, tuple[str, Any]] = {"params": ("params", str), "state": (stage, str)}
    if STAGES[stage].fans_out:
        inputs |= {"count": (f"{stage}_count", str), "parts": (f"{stage}_parts", list[str])}
    return inputs


def _stage_pipeline(stage: str, deployment: Deployment) -> Any:
    """A pipeline of its own, since Kubeflow lets no task wait for one that is inside a condition."""

    def whole(params: Any) -> dsl.ContainerSpec:
        return _container(deployment, "stage", stage, "-p", params)

    def share(params: Any, part: Any, count: Any) -> dsl.ContainerSpec:
        return _container(deployment, "stage", stage, "-p", params, "--part", part, "--parts", count)

    def graph(params: Any, state: Any, count: Any = None, parts: Any = None) -> None:
        with dsl.If(state == "due"):
            shares = []
            if STAGES[stage].fans_out:
                share_types = {"params": str, "part": str, "count": str}
                component = dsl.container_component(_typed(share, f"{stage}_part", share_types))
                with dsl.ParallelFor(parts) as part:
                    shares.append(_placed(component(params=params, part=part, count=count), stage, deployment))
            component = dsl.container_component(_typed(whole, stage, {"params": str}))
            _placed(component(params=params), stage, deployment).after(*shares)

    types = {name: kind for name, (_, kind) in _stage_inputs(stage).items()}
    return dsl.pipeline(_typed(graph, f"{stage}_stage", types))


def _container(deployment: Deployment, *arguments: Any) -> dsl.ContainerSpec:
    change_directory = ["env", f"--chdir={deployment.directory}"] if deployment.directory else []
    return dsl.ContainerSpec(deployment.pods.image, [*change_directory, "clipsieve"], list(arguments))


def _placed(task: dsl.PipelineTask, name: str, deployment: Deployment) -> dsl.PipelineTask:
    needs, pods = deployment.needs(name), deployment.pods
    task.set_caching_options(False)  # its cache would not notice that a pool has changed; the store does
    task.set_cpu_request(needs.cpu).set_memory_request(needs.memory).set_memory_limit(needs.memory)
    task.set_retry(needs.retries, backoff_duration=f"{deployment.retry_delay_seconds}s")
    if needs.gpus:
        task.set_accelerator_type(GPU_RESOURCE).set_accelerator_limit(needs.gpus)
    kubernetes.set_timeout(task, needs.timeout_minutes * 60)
    kubernetes.set_security_context(task, run_as_user=USER_ID, run_as_non_root=True)
    kubernetes.set_image_pull_policy(task, pods.pull_policy)
    kubernetes.set_image_pull_secrets(task, list(pods.pull_secrets))
    kubernetes.empty_dir_mount(task, "shm", "/dev/shm", medium="Memory")
    for claim, path in pods.volumes.items():
        kubernetes.mount_pvc(task, claim, path)
    for variable, value in pods.environment(needs).items():
        task.set_env_variable(variable, value)
    for variable, secret in (pods.secrets | needs.secrets).items():
        kubernetes.use_secret_as_env(task, secret.name, {secret.key: variable})
    for toleration in needs.tolerations:
        kubernetes.add_toleration(task, **toleration.model_dump(exclude_none=True))
    for label, value in needs.node_selector.items():
        kubernetes.add_node_selector(task, label, value)
    return task


def _typed(body: Callable, name: str, types: Mapping[str, Any], defaults: Mapping[str, object] = {}) -> Callable:
    """`body` with a name and a signature: Kubeflow reads a component's interface from those, and ours vary."""

    def function(*values: Any) -> Any:
        return body(**dict(zip(types, values, strict=True)))

    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    parameters = [
        inspect.Parameter(key, kind, annotation=types[key], default=defaults.get(key, empty)) for key in types
    ]
    vars(function)["__signature__"] = inspect.Signature(parameters)
    function.__name__, function.__doc__ = name, body.__doc__
    return function
