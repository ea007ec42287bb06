"""What must hold on a real cluster. `run.sh` runs this inside the cluster's network."""

import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import browser
import kubeflow_pods
import requests
from cluster import AIRFLOW, MLFLOW, Airflow, kubectl, passed, password, wait_for
from kubernetes import client, config, watch

import clipsieve
from clipsieve.orchestration.deployment import GPU_RESOURCE, USER_ID
from clipsieve.settings.load import load_settings
from clipsieve.stages.graph import STAGES
from clipsieve.stages.job import Job

ROOT = Path(__file__).resolve().parents[2]
STATE = Path(sys.argv[1])
VOLUMES = STATE / "volumes"
SHARED = VOLUMES / "shared"  # /shared in a pod

TYPED = """it's "$(MLFLOW_TRACKING_PASSWORD)" $$ `id` {{ 7 * 7 }} é"""
OVERRIDES = {
    "embed.precision": "fp32",
    "sketch.max_steps": 10,
    "synthesize.pairs": 4,
    "synthesize.decoder": "nearest",
    "train.scope": "full",
    "train.steps": 80,
    "train.learning_rate": 0.003,
    "train.mix": 1,
}
FORM = {
    "pool": "/shared/demo-data/pool",
    "target": "/shared/demo-data/target",
    "model": "local-dir:/shared/model",
    "method": "coverage",
    "fraction": 0.2,
    "overrides": [
        *(f"{key}={value}" for key, value in OVERRIDES.items()),
        "evaluate.path=/shared/demo-data/benchmarks",
        f"tracking.experiment={TYPED}",
    ],
}
# The model starts from random weights and is tested on a hundred digits, so that interval is wide.
LENIENT = ["promote.max_general_loss=25"]


def install() -> None:
    _make_volumes()
    subprocess.run([ROOT / "helm/new-secret.sh", "passwords"], check=True)
    chart = ["clipsieve", ROOT / "helm/clipsieve", "--values", ROOT / "e2e/cluster/values.yaml"]
    subprocess.run(["helm", "install", *chart, "--wait", "--wait-for-jobs", "--timeout=20m"], check=True)
    for url in (f"{AIRFLOW}/api/v2/dags", f"{MLFLOW}/api/2.0/mlflow/experiments/search?max_results=1"):
        passed(f"{url} needs a login", requests.get(url).status_code == 401)
    account = "--as=system:serviceaccount:default:clipsieve-airflow"
    may_read = subprocess.run(["kubectl", "auth", "can-i", "-q", "get", "secrets", account]).returncode == 0
    passed("Airflow may not read secrets", not may_read)
    airflow = Airflow()
    wait_for("the DAGs", lambda: airflow.call("GET", "dags")["total_entries"] == 3)


def wrong_input() -> None:
    airflow = Airflow()
    mistakes = {
        "did you mean fraction?": {"fractoin": 0.3},
        "did you mean select.fraction?": {"overrides": ["select.fractoin=0.3"]},
        "tracking.uri is fixed": {"overrides": ["tracking.uri=http://localhost:5001"]},
        "/shared/nothing": {"pool": "/shared/nothing"},
    }
    for message, mistake in mistakes.items():
        run = airflow.trigger("curate", FORM | mistake)
        failed_once = run.end() == "failed" and run.task("plan")["try_number"] == 1
        passed(f"{mistake} fails without a retry, and says why", failed_once and message in run.log("plan"))


def two_runs_and_a_kill() -> None:
    airflow, pods = Airflow(), _watch_pods()
    job = Job(load_settings(None, _host_settings(0.2) | {"workdir": STATE / "reference"}))
    finished, held = (job.feature_key(shard) for shard in job.shards("pool")[0:4:2])  # part 0's first two
    features = SHARED / "work/artifacts/features"
    lock = Job(job.settings.model_copy(update={"workdir": SHARED / "work"})).store.lock("features", held)

    with lock:  # part 0 stops at its second shard, so the kill is sure to come in mid-stage
        _give_to_pods(SHARED / "work")
        first = airflow.trigger("adapt", FORM)
        wait_for("the first shard", (features / finished).exists)
        before = (features / finished / "artifact.json").stat()
        kubectl("delete", "pod", "--selector=task_id=embed_part,map_index=0", "--grace-period=1")
        passed("the pod was killed with a shard left to do", not (features / held).exists())
        second = airflow.trigger("curate", FORM | {"fraction": 0.3})
        wait_for("the second run's plan", lambda: second.task("embed_split")["state"] == "success")
    passed("both runs succeed", first.end() == second.end() == "success")

    after = (features / finished / "artifact.json").stat()
    passed("the killed task was retried", first.task("embed_part", 0)["try_number"] == 2)
    passed(
        "its finished shard was not redone", (before.st_ino, before.st_ctime_ns) == (after.st_ino, after.st_ctime_ns)
    )
    shards = sum(len(job.shards(role)) for role in job.roles)
    embeddings = list(features.with_name("embed").iterdir())
    passed("the runs share one embedding", (len(embeddings), len(list(features.iterdir()))) == (1, shards))

    gpus = {task: count for (dag, task), count in pods.items() if dag == "clipsieve_adapt"}
    passed("every stage ran as a pod", set(STAGES) <= set(gpus), gpus)
    asked = {name: bool(gpus.get(f"{name}_part") or gpus[name]) for name in STAGES}
    passed("GPU stages alone were given a GPU", asked == {name: stage.gpu for name, stage in STAGES.items()})
    passed("two pods trained together", [first.task("train_part", node)["state"] for node in (0, 1)] == ["success"] * 2)


def their_results() -> None:
    first, second = map(Airflow().latest, ("adapt", "curate"))
    for run, fraction in ((first, 0.2), (second, 0.3)):
        expected = _reference_subset(fraction)
        passed(f"the subset of {fraction} is `clipsieve run`'s", _subset(run.result("select")["path"]) == expected)
        tag = _summary(run.result("version")["path"])["tag"]
        _in_pod("subset", "get", tag, f"--out=/shared/{tag}", "--set=version.repository=/shared/repository")
        passed(f"DVC restores it from {tag}", _subset(f"/shared/{tag}") == expected)
    git = ["git", "-C", SHARED / "repository", "-c", "safe.directory=*"]
    subprocess.run([*git, "fsck", "--no-dangling"], check=True)
    passed("the repository is clean", not subprocess.check_output([*git, "--no-optional-locks", "status", "--short"]))

    version = _mlflow("registered-models/alias", name="clipsieve", alias="candidate")["model_version"]
    tags = {tag["key"]: tag.get("value") for tag in version["tags"]}
    passed("the candidate names its subset", tags["subset.version"] == _summary(first.result("version")["path"])["tag"])
    link = first.get("/taskInstances/select/links")["extra_links"]["MLflow"]
    passed("tasks link to the MLflow run", link.endswith(version["run_id"]), link)
    experiment = _mlflow("experiments/get", experiment_id=link.split("/")[-3])["experiment"]
    passed("typed text reached the stages as it was", experiment["name"] == TYPED, experiment["name"])


def refusals() -> None:
    airflow = Airflow()
    run = airflow.trigger("promote", {"overrides": ["promote.min_domain_gain=99"]})
    passed("a version that gains too little is refused", run.end() == "failed" and "was refused" in run.log("check"))
    run = airflow.trigger("promote", {"overrides": LENIENT})
    run.await_approval()
    answer = {"chosen_options": ["Reject"], "params_input": {"reason": "not this week"}}
    airflow.call("PATCH", f"{run.path}/taskInstances/approve/-1/hitlDetails", answer)
    passed("a rejection fails the run and says why", run.end() == "failed" and "not this week" in run.log("approve"))
    passed("neither moved the champion", "champion" not in _aliases())


def in_a_browser() -> None:
    browser.trigger_and_approve(FORM, LENIENT, STATE / "screenshots")
    passed("the champion moved", _aliases().get("champion") == _aliases()["candidate"], _aliases())


def kubeflow() -> None:
    text = kubectl("get", "configmap", "clipsieve-deployment", r"-ojsonpath={.data.deployment\.yaml}")
    text = text.replace("train_nodes: 2", "train_nodes: 1").replace("/shared/work", "/shared/kubeflow-work")
    (STATE / "deployment.yaml").write_text(text)
    compiled = STATE / "clipsieve_adapt.yaml"
    subprocess.run(
        [ROOT / ".venv-kfp/bin/clipsieve", "kubeflow", STATE / "deployment.yaml", "-o", compiled], check=True
    )
    overrides = "\n".join([*FORM["overrides"], "tracking.experiment=kubeflow", "publish.name=from-kubeflow"])
    ran = kubeflow_pods.run(compiled, {name: str(FORM[name]) for name in FORM} | {"overrides": overrides}, SHARED)
    passed("every stage's container ran as a pod", {f"exec-{stage}" for stage in STAGES} <= set(ran), ran)
    (selected,) = (SHARED / "kubeflow-work/artifacts/select").iterdir()
    passed("its subset is `clipsieve run`'s", _subset(str(selected)) == _reference_subset(0.2))
    passed("it registered a version", _mlflow("registered-models/alias", name="from-kubeflow", alias="candidate"))


def _make_volumes() -> None:
    import toy
    from clipsieve.studies.demo import prepare

    for folder in (VOLUMES, STATE / "reference"):
        shutil.rmtree(folder, ignore_errors=True)
    prepare(SHARED)
    toy.write_model(SHARED / "model", toy.MODELS["clip"])
    _give_to_pods(SHARED)
    on_this_node = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
    for name in ("shared", "postgres", "airflow", "mlflow"):
        (VOLUMES / name).mkdir(exist_ok=True)
        spec = {
            "capacity": {"storage": "1Ti"},
            "accessModes": ["ReadWriteOnce", "ReadWriteMany"],
            "claimRef": {"namespace": "default", "name": f"clipsieve-{name}"},
            "local": {"path": str(VOLUMES / name)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [on_this_node]}},
        }
        volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}
        kubectl("create", "-f-", given=volume)


def _give_to_pods(folder: Path) -> None:
    for path in (folder, *folder.rglob("*")):
        os.chown(path, USER_ID, USER_ID)


def _watch_pods() -> dict[tuple[str, str], int]:
    """The GPUs of every task's pod that has been scheduled, by DAG and task. It fills as they come."""
    seen = {}

    def follow() -> None:
        config.load_kube_config()
        pods = client.CoreV1Api().list_namespaced_pod
        for event in watch.Watch().stream(pods, "default", label_selector="app=clipsieve-task", resource_version="0"):
            labels, spec = event["raw_object"]["metadata"]["labels"], event["raw_object"]["spec"]
            if spec.get("nodeName"):
                gpus = spec["containers"][0]["resources"]["limits"].get(GPU_RESOURCE, 0)
                seen[labels["dag_id"], labels["task_id"]] = int(gpus)

    threading.Thread(target=follow, daemon=True).start()
    return seen


def _in_pod(*arguments: str) -> None:
    container = {"command": ["clipsieve", *arguments], "env": [{"name": "DVC_SITE_CACHE_DIR", "value": "/tmp/dvc"}]}
    mounts = {"pvcMount": [{"constant": "clipsieve-shared", "mountPath": "/shared"}]}
    kubeflow_pods.run_pod(container | {"image": "localhost/clipsieve-component:local"}, mounts)


def _host_settings(fraction: float) -> dict[str, object]:
    return OVERRIDES | {
        "pool.path": str(SHARED / "demo-data/pool"),
        "target.path": str(SHARED / "demo-data/target"),
        "evaluate.path": str(SHARED / "demo-data/benchmarks"),
        "model.name": f"local-dir:{SHARED / 'model'}",
        "select.method": FORM["method"],
        "select.fraction": fraction,
        "tracking.enabled": False,
    }


def _reference_subset(fraction: float) -> list[dict[str, Any]]:
    """Made on this machine, outside the cluster, in a workdir of its own."""
    results = clipsieve.run(_host_settings(fraction) | {"workdir": STATE / "reference"}, until="select")
    return _subset(str(results["select"].path))


def _on_host(path: str) -> Path:
    return SHARED / Path(path).relative_to("/shared") if path.startswith("/shared/") else Path(path)


def _subset(folder: str) -> list[dict[str, Any]]:
    import pyarrow.parquet as pq

    return pq.read_table(_on_host(folder) / "subset.parquet", columns=["uid", "rank", "weight"]).to_pylist()


def _summary(folder: str) -> dict[str, Any]:
    return json.loads((_on_host(folder) / "artifact.json").read_bytes())["summary"]


def _mlflow(path: str, **query: str) -> Any:
    answer = requests.get(f"{MLFLOW}/api/2.0/mlflow/{path}", query, auth=("admin", password("mlflow")))
    answer.raise_for_status()
    return answer.json()


def _aliases() -> dict[str, str]:
    model = _mlflow("registered-models/get", name="clipsieve")["registered_model"]
    return {it["alias"]: it["version"] for it in model["aliases"]}


CHECKS = (install, wrong_input, two_runs_and_a_kill, their_results, refusals, in_a_browser, kubeflow)

if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"  # as in the pods
    os.chdir(STATE)  # away from any params.yaml
    by_name = {check.__name__: check for check in CHECKS}
    for name in sys.argv[2:] or by_name:
        print(f"== {name}", flush=True)
        by_name[name]()
