import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from clipsieve.orchestration.deployment import Deployment
from clipsieve.settings.load import settings_from

CHART = Path(__file__).parents[2] / "helm" / "clipsieve"

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason=".ci/platform installs helm and runs these")


def helm(*options):
    return subprocess.run(["helm", "template", "cs", CHART, *options], capture_output=True, text=True)


def rendered(values):
    documents = yaml.safe_load_all(helm("--values", CHART / "ci" / values).stdout)
    return {(it["kind"], it["metadata"]["name"]): it for it in documents if it}


def deployment_of(objects):
    return Deployment(**yaml.safe_load(objects["ConfigMap", "cs-deployment"]["data"]["deployment.yaml"]))


def test_the_dags_can_read_the_deployment_file():
    deployment = deployment_of(rendered("full.yaml"))
    assert deployment.needs("train").gpus == 8
    assert deployment.pods.volumes == {"cs-shared": "/shared", "pools": "/pools"}
    assert {"MLFLOW_TRACKING_PASSWORD", "AWS_ACCESS_KEY_ID"} <= set(deployment.pods.secrets)
    assert settings_from(deployment.defaults | deployment.fixed).tracking.uri == "http://cs-mlflow:5000"


def pod_of(objects, kind, name):
    return objects[kind, f"cs-{name}"]["spec"]["template"]["spec"]


def test_tasks_never_get_the_admins_password():
    objects = rendered("full.yaml")
    pods = deployment_of(objects).pods
    (accounts,) = pod_of(objects, "Job", "accounts-1")["containers"]
    keys = {it["name"]: it["valueFrom"]["secretKeyRef"]["key"] for it in accounts["env"] if "valueFrom" in it}
    assert pods.env["MLFLOW_TRACKING_USERNAME"] == "clipsieve"
    assert pods.secrets["MLFLOW_TRACKING_PASSWORD"].key == keys["TASK_PASSWORD"] != keys["MLFLOW_TRACKING_PASSWORD"]
    defaults = settings_from({})
    assert accounts["args"][1:] == [f"--experiment={defaults.tracking.experiment}", f"--model={defaults.publish.name}"]


def test_people_get_their_roles_and_their_passwords(tmp_path):
    objects = rendered("full.yaml")
    pod = pod_of(objects, "Deployment", "airflow")
    migrate = pod["initContainers"][-1]
    environment = {variable["name"]: variable.get("value") for variable in migrate["env"]}
    assert environment["AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS"] == "admin:admin,ana:user,bo:user,cy:viewer"
    assert deployment_of(objects).approvers == ("cy",)

    (tmp_path / "passwords/..data").mkdir(parents=True)  # as the kubelet lays out a Secret
    for item in next(volume for volume in pod["volumes"] if volume["name"] == "passwords")["secret"]["items"]:
        (tmp_path / "passwords" / item["path"]).write_text(f'"{item["key"]}')
    script = migrate["command"][-1].replace("airflow db migrate", "").replace(">/airflow/", ">../")
    subprocess.run(["sh", "-euc", script.replace("cd /", "cd ")], check=True)
    passwords = json.loads((tmp_path / "passwords.json").read_text())
    assert passwords == {"admin": '"airflow-admin-password'} | {it: f'"airflow-user-{it}' for it in ("ana", "bo", "cy")}


@pytest.mark.parametrize("present", ["", "keys: airflow-db-password airflow-user-ana mlflow-admin-password "])
def test_the_script_gives_the_secret_the_keys_that_it_lacks_and_changes_none(present, tmp_path):
    kubectl = tmp_path / "kubectl"
    kubectl.write_text(f'#!/bin/sh\nif [ "$1" = get ]; then printf "{present}"; else echo "$@"; cat; fi\n')
    kubectl.chmod(0o755)
    script = [CHART.parent / "new-secret.sh", "passwords", "ana", "bo", "cy", "-n", "ml"]
    printed = subprocess.check_output(script, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}, text=True)
    command, _, given = printed.partition("\n")
    assert command.startswith("patch" if present else "create") and command.endswith("-n ml")
    added = yaml.safe_load(given)["stringData"] if present else dict(line.split("=", 1) for line in given.split())
    needed = re.findall(r"key: ((?:airflow|mlflow)-[\w-]+)", helm("--values", CHART / "ci/full.yaml").stdout)
    assert set(added) == set(needed) - set(present.split())
    assert len(set(added.values())) == len(added) and min(map(len, added.values())) >= 32


def test_nothing_is_exposed_runs_as_root_or_holds_a_password():
    objects = rendered("full.yaml")
    assert not {"Secret", "Ingress", "ClusterRole"} & {kind for kind, _ in objects}
    for (kind, _), it in objects.items():
        assert kind != "Service" or "type" not in it["spec"]
        if kind in ("Deployment", "Job"):
            pod = it["spec"]["template"]["spec"]
            assert pod["securityContext"]["runAsNonRoot"]
            assert kind == "Job" or all("livenessProbe" in container for container in pod["containers"])
            for container in pod["containers"] + pod.get("initContainers", []):
                for variable in container.get("env", []):
                    assert "valueFrom" in variable or not variable["name"].endswith(("PASSWORD", "SECRET", "KEY"))


def test_existing_servers_take_the_place_of_ours():
    objects = rendered("existing-servers.yaml")
    assert not {"Deployment", "PersistentVolumeClaim"} & {kind for kind, _ in objects}
    assert objects["RoleBinding", "cs-run-pods"]["subjects"][0]["namespace"] == "airflow"
    assert deployment_of(objects).fixed["tracking.uri"] == "https://mlflow.example.org"


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("secret=", "set `secret`"),
        ("secret=s,mlflow.enabled=false", "set mlflow.existingUri"),
        ("secret=s,pipeline.gpu.gpu=2", "gpu"),
        ("secret=s,pipeline.train_nodes=99", "raise airflow.parallelism"),
        ("secret=s,airflow.users={ana},airflow.approvers={ana}", "nobody may be in both"),
        ("secret=s,airflow.approvers={admin}", "admin in neither"),
        ("secret=s,airflow.users={ana:admin}", "pattern"),
        ("secret=s,airflow.enabled=false,airflow.approvers={ana}", "set pipeline.approvers"),
        ("secret=s,mlflow.models=null", "--reset-then-reuse-values"),
    ],
)
def test_wrong_values_are_refused(values, message):
    done = helm("--set", values)
    assert done.returncode and message in done.stderr
