"""Runs a compiled Kubeflow pipeline's containers as pods, one at a time, following its conditions and loops.

It stands in for a Kubeflow backend, and knows only what our pipelines use.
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
        run_pod(container | {"args": [_filled(it, inputs) for it in container["args"]]}, extras)
        kinds = component.get("outputDefinitions", {}).get("parameters", {})
        texts = {name: (shared / OUTPUTS / name).read_text() for name in kinds}
        return {name: it if kinds[name]["parameterType"] == "STRING" else json.loads(it) for name, it in texts.items()}

    def run_tasks(tasks: Values, inherited: Values) -> None:
        outputs: dict[str, Values] = {}
        earlier = {name: task.get("dependentTasks", []) for name, task in tasks.items()}
        for name in TopologicalSorter(earlier).static_order():
            task = tasks[name]
            inputs = {key: _value(it, inherited, outputs) for key, it in task["inputs"]["parameters"].items()}
            if condition := task.get("triggerPolicy", {}).get("condition"):
                key, expected = CONDITION.fullmatch(condition).groups()
                if inputs[key] != expected:
                    continue
            loop = task.get("parameterIterator")
            turns = [{loop["itemInput"]: it} for it in inputs[loop["items"]["inputParameter"]]] if loop else [{}]
            for turn in turns:
                outputs[name] = run_component(pipeline["components"][task["componentRef"]["name"]], inputs | turn)

    run_component(pipeline["root"], form)
    return ran


def run_pod(container: Values, extras: Values) -> None:
    name, resources = f"step-{uuid.uuid4().hex[:8]}", container.get("resources", {})
    limits = {"memory": resources.get("resourceMemoryLimit", "2Gi")}
    limits[GPU_RESOURCE] = resources.get("accelerator", {}).get("resourceCount", "0")
    secrets = [
        {"name": it["envVar"], "valueFrom": {"secretKeyRef": {"name": secret["secretName"], "key": it["secretKey"]}}}
        for secret in extras.get("secretAsEnv", [])
        for it in secret["keyToEnv"]
    ]
    claims = {it["constant"]: it["mountPath"] for it in extras["pvcMount"]}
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


def _filled(argument: str, inputs: Values) -> str:
    if argument.startswith('{"Concat"'):
        return "".join(_filled(it, inputs) for it in json.loads(argument)["Concat"])
    argument = OUTPUT.sub(rf"/shared/{OUTPUTS}/\1", argument)
    return INPUT.sub(lambda found: str(inputs[found[1]]).replace("$", "$$"), argument)
