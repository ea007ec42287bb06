"""Runs a compiled Kubeflow pipeline's containers as pods, one at a time, following its conditions and loops.

It stands in for the open-source Kubeflow backend. It knows only what our pipelines use, and refuses any placeholder
that some version of that backend's driver or launcher (backend/src/v2 in kubeflow/pipelines) gets wrong.
"""

import json
import re
import uuid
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


def run(compiled: Path, form: Values, shared: Path) -> list[str]:
    """Returns the executors in the order in which they ran."""
    pipeline, platform = yaml.safe_load_all(compiled.read_text())
    ran = []

    def run_component(component: Values, inputs: Values) -> Values:
        if "dag" in component:
            run_tasks(component["dag"]["tasks"], inputs)
            return {}
        ran.append(executor := component["executorLabel"])
        container = pipeline["deploymentSpec"]["executors"][executor]["container"]
        extras = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"][executor]
        if any("{{" in text for text in [*container["command"], json.dumps(container.get("env"))]):
            raise ValueError(f"{executor} has a placeholder outside its arguments")
        run_pod(container | {"args": [resolved(argument, inputs) for argument in container["args"]]}, extras)
        kinds = component.get("outputDefinitions", {}).get("parameters", {})
        texts = {name: (shared / OUTPUTS / name).read_text() for name in kinds}
        return texts | {name: json.loads(texts[name]) for name in kinds if kinds[name]["parameterType"] != "STRING"}

    def run_tasks(tasks: Values, inherited: Values) -> None:
        outputs: dict[str, Values] = {}
        earlier = {name: task.get("dependentTasks", []) for name, task in tasks.items()}
        for name in TopologicalSorter(earlier).static_order():
            task = tasks[name]
            inputs = {key: _value(source, inherited, outputs) for key, source in task["inputs"]["parameters"].items()}
            if condition := task.get("triggerPolicy", {}).get("condition"):
                key, expected = CONDITION.fullmatch(condition).groups()
                if inputs[key] != expected:
                    continue
            loop = task.get("parameterIterator")
            turns = [{loop["itemInput"]: item} for item in inputs[loop["items"]["inputParameter"]]] if loop else [{}]
            for turn in turns:
                outputs[name] = run_component(pipeline["components"][task["componentRef"]["name"]], inputs | turn)

    fields = pipeline["root"]["inputDefinitions"]["parameters"]
    run_component(pipeline["root"], {name: field["defaultValue"] for name, field in fields.items()} | form)
    return ran


def run_pod(container: Values, extras: Values) -> None:
    name, resources = f"step-{uuid.uuid4().hex[:8]}", container.get("resources", {})
    limits = {"memory": resources.get("resourceMemoryLimit", "2Gi")}
    limits[GPU_RESOURCE] = resources.get("accelerator", {}).get("resourceCount", "0")
    secrets = [
        {"name": key["envVar"], "valueFrom": {"secretKeyRef": {"name": secret["secretName"], "key": key["secretKey"]}}}
        for secret in extras.get("secretAsEnv", [])
        for key in secret["keyToEnv"]
    ]
    claims = {mount["constant"]: mount["mountPath"] for mount in extras["pvcMount"]}
    main = container | {
        "name": "main",
        "imagePullPolicy": "Never",
        "env": container["env"] + secrets,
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
    if wait_for(name, lambda: ended & {kubectl("get", "pod", name, "-ojsonpath={.status.phase}")}) == {"Failed"}:
        raise RuntimeError(kubectl("logs", name))
    kubectl("delete", "pod", name, "--wait=false")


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
