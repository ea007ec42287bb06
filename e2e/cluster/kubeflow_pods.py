"""Runs a compiled Kubeflow pipeline's containers as pods, following its order, conditions and loops.

It stands in for the open-source Kubeflow backend (backend/src/v2 in kubeflow/pipelines), and knows only what our
pipelines use. It refuses a placeholder that some version of that backend's driver or launcher gets wrong. As there, a
task starts only if all before it have succeeded, and one behind a false condition has not.
"""

import json
import re
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import yaml
from cluster import kubectl, wait_for

from clipsieve.orchestration.deployment import GPU_RESOURCE

INPUT = re.compile(r"\{\{\$\.inputs\.parameters\['([^']+)'\]\}\}")
OUTPUT = re.compile(r"\{\{\$\.outputs\.parameters\['([^']+)'\]\.output_file\}\}")
CONDITION = re.compile(r"inputs\.parameter_values\['([^']+)'\] == '([^']*)'")
OUTPUTS = "kubeflow-outputs"

Values = dict[str, Any]


@dataclass
class Ran:
    executors: list[str] = field(default_factory=list)  # in the order in which they started
    outputs: Values = field(default_factory=dict)
    log: str = ""


def run(compiled: Path, form: Values, shared: Path) -> Ran:
    pipeline, platform = yaml.safe_load_all(compiled.read_text())
    ran = Ran()

    def run_component(component: Values, inputs: Values) -> Values:
        if "dag" in component:
            run_tasks(component["dag"]["tasks"], inputs)
            return {}
        ran.executors.append(executor := component["executorLabel"])
        container = pipeline["deploymentSpec"]["executors"][executor]["container"]
        extras = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"][executor]
        if any("{{" in text for text in [*container["command"], json.dumps(container.get("env"))]):
            raise ValueError(f"{executor} has a placeholder outside its arguments")
        log = run_pod(container | {"args": [resolved(argument, inputs) for argument in container["args"]]}, extras)
        ran.log += log
        kinds = component.get("outputDefinitions", {}).get("parameters", {})
        texts = {name: (shared / OUTPUTS / name).read_text() for name in kinds}
        ran.outputs |= texts
        return texts | {name: json.loads(texts[name]) for name in kinds if kinds[name]["parameterType"] != "STRING"}

    def run_tasks(tasks: Values, inherited: Values) -> None:
        succeeded: dict[str, Values] = {}
        earlier = {name: task.get("dependentTasks", []) for name, task in tasks.items()}
        for name in TopologicalSorter(earlier).static_order():
            task = tasks[name]
            if not succeeded.keys() >= set(earlier[name]):
                continue
            inputs = {key: _value(source, inherited, succeeded) for key, source in task["inputs"]["parameters"].items()}
            if condition := task.get("triggerPolicy", {}).get("condition"):
                key, expected = CONDITION.fullmatch(condition).groups()
                if inputs[key] != expected:
                    continue
            component = pipeline["components"][task["componentRef"]["name"]]
            if loop := task.get("parameterIterator"):
                run_loop(component, inputs, loop)
            succeeded[name] = {} if loop else run_component(component, inputs)

    def run_loop(component: Values, inputs: Values, loop: Values) -> None:
        items = json.loads(loop["items"]["raw"]) if "raw" in loop["items"] else inputs[loop["items"]["inputParameter"]]
        at_once(lambda item: run_component(component, inputs | {loop["itemInput"]: item}), items)

    fields = pipeline["root"]["inputDefinitions"]["parameters"]
    if unknown := form.keys() - fields.keys():
        raise ValueError(f"the pipeline has no parameter {unknown}")
    run_component(pipeline["root"], {name: field["defaultValue"] for name, field in fields.items()} | form)
    return ran


def at_once(turn: Callable[[str], object], items: list[str]) -> None:
    """Training's nodes wait for each other."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(turn, items))


def run_pod(container: Values, extras: Values) -> str:
    """Returns its log, or raises a RuntimeError with it."""
    name, resources = f"step-{uuid.uuid4().hex[:8]}", container.get("resources", {})
    limits = {"memory": resources.get("resourceMemoryLimit", "2Gi")}
    limits[GPU_RESOURCE] = resources.get("accelerator", {}).get("resourceCount", "0")
    secrets = [
        {"name": key["envVar"], "valueFrom": {"secretKeyRef": {"name": secret["secretName"], "key": key["secretKey"]}}}
        for secret in extras.get("secretAsEnv", [])
        for key in secret["keyToEnv"]
    ]
    fields = [
        {"name": variable["name"], "valueFrom": {"fieldRef": {"fieldPath": variable["fieldPath"]}}}
        for variable in extras.get("fieldPathAsEnv", [])
    ]
    claims = {mount["constant"]: mount["mountPath"] for mount in extras["pvcMount"]}
    main = container | {
        "name": "main",
        "imagePullPolicy": "Never",
        "env": container["env"] + secrets + fields,
        "resources": {"limits": limits},
        "volumeMounts": [{"name": claim, "mountPath": path} for claim, path in claims.items()],
    }
    spec = {
        "restartPolicy": "Never",
        "hostNetwork": True,
        "containers": [main],
        "tolerations": extras.get("tolerations", []),
        "volumes": [{"name": claim, "persistentVolumeClaim": {"claimName": claim}} for claim in claims],
    }
    kubectl("create", "-f-", given={"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
    ended = {"Succeeded", "Failed"}
    phase = wait_for(name, lambda: ended & {kubectl("get", "pod", name, "-ojsonpath={.status.phase}")})
    log = kubectl("logs", name)
    kubectl("delete", "pod", name, "--wait=false")
    if phase == {"Failed"}:
        raise RuntimeError(log)
    return log


def _value(source: Values, inherited: Values, outputs: dict[str, Values]) -> object:
    if made := source.get("taskOutputParameter"):
        return outputs[made["producerTask"]][made["outputParameterKey"]]
    return inherited[source["componentInputParameter"]]


def resolved(argument: str, inputs: Values) -> str:
    """Like the backend, this leaves `$(NAME)` in a value for Kubernetes to expand."""
    if output := OUTPUT.fullmatch(argument):
        return f"/shared/{OUTPUTS}/{output[1]}"
    if (given := INPUT.fullmatch(argument)) and isinstance(inputs[given[1]], str):
        return inputs[given[1]]
    if "{{" in argument or argument.startswith(('{"Concat"', '{"IfPresent"')):
        raise ValueError(f"the backend resolves only a whole argument that stands for text, and not {argument}")
    return argument
