"""A command as a task of a Kubeflow pipeline.

A placeholder is always a whole argument and stands for text. Versions of the open-source backend differ on all else:
they leave `ConcatPlaceholder` unresolved, drop the text around a placeholder, or turn a number into nothing.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from kfp import dsl, kubernetes

from clipsieve.orchestration.deployment import GPU_RESOURCE, USER_ID, Deployment, Needs, literal

# Argo's policies. It cannot tell wrong input from a passing fault, since Kubeflow's launcher hides the exit status.
# Kubeflow installs the second as the default, under which neither an evicted pod nor a failed one is tried again.
AFTER_ANY_FAILURE, IF_THE_POD_IS_LOST = "Always", "OnError"


def container_task(
    name: str,
    deployment: Deployment,
    needs: Needs,
    arguments: Callable[..., list[Any]],
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any] = {},
    retried: str = AFTER_ANY_FAILURE,
) -> dsl.PipelineTask:
    """`arguments` is given a placeholder for each input and output, and returns the arguments of `python`."""

    def container(**placeholders: Any) -> dsl.ContainerSpec:
        change_directory = ["env", f"--chdir={deployment.directory}"] if deployment.directory else []
        words = [literal(word) if isinstance(word, str) else word for word in arguments(**placeholders)]
        return dsl.ContainerSpec(deployment.pods.image, [*change_directory, "python", "-P"], words)

    types = dict.fromkeys(inputs, str) | {output: dsl.OutputPath(kind) for output, kind in outputs.items()}
    task = dsl.container_component(typed(container, name, types))(**inputs)
    task.set_caching_options(False)  # its cache would not notice that a pool has changed; the store does

    # Argo takes the "longest backoff" as a deadline for all tries together. Left out, it is an hour.
    delay, timeout = deployment.retry_delay_seconds, needs.timeout_minutes * 60
    all_tries = (needs.retries + 1) * (timeout + delay)
    task.set_retry(needs.retries, f"{delay}s", backoff_factor=1, backoff_max_duration=f"{all_tries}s", policy=retried)
    kubernetes.set_timeout(task, timeout)
    _place(task, deployment, needs)
    return task


def _place(task: dsl.PipelineTask, deployment: Deployment, needs: Needs) -> None:
    pods = deployment.pods
    task.set_cpu_request(needs.cpu).set_memory_request(needs.memory).set_memory_limit(needs.memory)
    if needs.gpus:
        task.set_accelerator_type(GPU_RESOURCE).set_accelerator_limit(needs.gpus)
    kubernetes.set_security_context(task, run_as_user=USER_ID, run_as_non_root=True)
    kubernetes.set_image_pull_policy(task, pods.pull_policy)
    kubernetes.set_image_pull_secrets(task, list(pods.pull_secrets))
    kubernetes.empty_dir_mount(task, "shm", "/dev/shm", medium="Memory")
    for claim, path in pods.volumes.items():
        kubernetes.mount_pvc(task, claim, path)
    kubernetes.use_field_path_as_env(task, "POD_IP", "status.podIP")
    for variable, value in pods.environment(needs).items():
        task.set_env_variable(variable, literal(value))
    for variable, secret in (pods.secrets | needs.secrets).items():
        kubernetes.use_secret_as_env(task, secret.name, {secret.key: variable})
    for toleration in needs.tolerations:
        kubernetes.add_toleration(task, **toleration.model_dump(exclude_none=True))
    for label, value in needs.node_selector.items():
        kubernetes.add_node_selector(task, label, value)


def typed(body: Callable, name: str, types: Mapping[str, Any], defaults: Mapping[str, object] = {}) -> Callable:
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
