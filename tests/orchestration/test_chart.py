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
    ],
)
def test_wrong_values_are_refused(values, message):
    done = helm("--set", values)
    assert done.returncode and message in done.stderr
