"""What must hold on a real cluster. `run.sh` runs this inside the cluster's network."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import browser
import kubeflow_pods
import requests
import yaml
from cluster import AIRFLOW, APPROVER, MLFLOW, USER, Airflow, kubectl, passed, secret, wait_for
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
    "train.steps": 80,
    "train.learning_rate": 0.003,
    "train.mix": 1,
}
FORM = {
    "pool": "/shared/demo-data/pool",
    "target": "/shared/demo-data/target",
    "model": "local-dir:/shared/model",
    "own_benchmarks": "/shared/demo-data/benchmarks",
    "method": "coverage",
    "fraction": 0.2,
    "overrides": [*(f"{key}={value}" for key, value in OVERRIDES.items()), f"tracking.experiment={TYPED}"],
}
# From random weights, only the whole model gains enough to be promoted. Kubeflow's run has the default scope.
ADAPT = FORM | {"scope": "full"}
# The model starts from random weights and is tested on a hundred digits, so that interval is wide.
LENIENT = ["promote.max_general_loss=25"]


def install() -> None:
    _make_volumes()
    subprocess.run([ROOT / "helm/new-secret.sh", "passwords", USER, APPROVER], check=True)
    chart = ["clipsieve", ROOT / "helm/clipsieve", "--values", ROOT / "e2e/cluster/values.yaml"]
    subprocess.run(["helm", "install", *chart, "--wait", "--wait-for-jobs", "--timeout=20m"], check=True)
    for url in (f"{AIRFLOW}/api/v2/dags", f"{MLFLOW}/api/2.0/mlflow/experiments/search?max_results=1"):
        passed(f"{url} needs a login", requests.get(url).status_code == 401)
    account = "--as=system:serviceaccount:default:clipsieve-airflow"
    may_read = subprocess.run(["kubectl", "auth", "can-i", "-q", "get", "secrets", account]).returncode == 0
    passed("Airflow may not read secrets", not may_read)
    tasks = "clipsieve", secret("mlflow-task-password")
    deleted = requests.delete(
        f"{MLFLOW}/api/2.0/mlflow/registered-models/delete", json={"name": "clipsieve"}, auth=tasks
    )
    passed("the tasks may not delete the model", deleted.status_code == 403, deleted.status_code)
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
        first = airflow.trigger("adapt", ADAPT)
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
    passed("tasks link to the MLflow run", f"/runs/{version['run_id']}?" in link, link)
    summary = first.result("summary")
    passed("the summary names the version", str(summary["version"]) == version["version"], summary["lines"])
    experiment = _mlflow("experiments/get", experiment_id=re.search(r"/experiments/(\d+)/", link)[1])["experiment"]
    passed("typed text reached the stages as it was", experiment["name"] == TYPED, experiment["name"])


def refusals() -> None:
    airflow = Airflow()
    run = airflow.trigger("promote", {"overrides": ["promote.min_domain_gain=99"]})
    passed("a version that gains too little is refused", run.end() == "failed" and "was refused" in run.log("check"))
    run = airflow.trigger("promote", {"overrides": LENIENT})
    run.await_approval()
    approver, question = Airflow(APPROVER), f"{run.path}/taskInstances/approve/-1/hitlDetails"
    answer = {"chosen_options": ["Reject"], "params_input": {"reason": "not this week"}}
    passed("who triggers may not answer", airflow.ask("PATCH", question, answer).status_code == 403)
    triggered = approver.ask("POST", "dags/clipsieve_promote/dagRuns", {"logical_date": None})
    passed("who answers may not trigger", triggered.status_code == 403)
    approver.call("PATCH", question, answer)
    passed("a rejection fails the run and says why", run.end() == "failed" and "not this week" in run.log("approve"))
    passed("it is kept on the version", _review("clipsieve") == ["rejected", APPROVER, "not this week"])

    run = airflow.trigger("promote", {"version": 1, "overrides": LENIENT})
    run.await_approval()
    result = {"key": "answer", "value": {"name": "clipsieve", "version": 1, "approved": True}}
    written = airflow.ask("POST", f"{run.path}/taskInstances/approve/xcomEntries", result)
    passed("a user may not write the answer", written.status_code == 403)
    airflow.call("PATCH", f"{run.path}/taskInstances/approve", {"new_state": "success"})
    passed(
        "a task marked as done is no approval", run.end() == "failed" and "nobody has approved" in run.log("promote")
    )
    passed("none of them moved the champion", "champion" not in _aliases("clipsieve"))


def in_a_browser() -> None:
    browser.trigger_and_approve(ADAPT, {"version": 1, "overrides": LENIENT}, STATE / "screenshots")
    passed("the champion moved", _aliases("clipsieve") == {"candidate": "1", "champion": "1"})


def kubeflow() -> None:
    text = kubectl("get", "configmap", "clipsieve-deployment", r"-ojsonpath={.data.deployment\.yaml}")
    deployment = yaml.safe_load(text.replace("/shared/work", "/shared/kubeflow-work")) | {"approvers": []}
    (STATE / "deployment.yaml").write_text(json.dumps(deployment))

    def start(pipeline: str, **form: str) -> kubeflow_pods.Ran:
        command = [ROOT / ".venv-kfp/bin/clipsieve", "kubeflow", "deployment.yaml", f"--pipeline={pipeline}"]
        subprocess.run(command, cwd=STATE, check=True)
        return kubeflow_pods.run(STATE / f"clipsieve_{pipeline}.yaml", form, SHARED)

    name, overrides = "from-kubeflow", json.dumps([*FORM["overrides"], "tracking.experiment=clipsieve"])
    ran = start("adapt", **{key: str(FORM[key]) for key in FORM} | {"name": name, "overrides": overrides})
    stages = {executor.removeprefix("exec-").removesuffix("-part") for executor in ran.executors}
    passed("every stage's container ran as a pod", set(STAGES) <= stages, ran.executors)
    passed("two pods trained together", ran.executors.count("exec-train-part") == 2)
    (selected,) = (SHARED / "kubeflow-work/artifacts/select").iterdir()
    passed("its subset is `clipsieve run`'s", _subset(str(selected)) == _reference_subset(0.2))
    passed("its summary names the version", ran.outputs["version"] == "1", ran.outputs["summary"])

    start("promote", name=name, version="1", decision="reject", reviewer=APPROVER, reason="no gain")
    passed("a rejection is kept on the version", _review(name) == ["rejected", APPROVER, "no gain"])
    # The champion that Airflow made, and that the registry alone holds for this workdir.
    passed("a check finds the champion", "version 1 is the champion already" in start("promote").log)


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
    answer = requests.get(f"{MLFLOW}/api/2.0/mlflow/{path}", query, auth=("reader", secret("mlflow-reader-password")))
    answer.raise_for_status()
    return answer.json()


def _aliases(name: str) -> dict[str, str]:
    model = _mlflow("registered-models/get", name=name)["registered_model"]
    return {it["alias"]: it["version"] for it in model["aliases"]}


def _review(name: str) -> list[str]:
    """The decision on version 1, its reviewer and the reason."""
    version = _mlflow("model-versions/get", name=name, version="1")["model_version"]
    tags = {tag["key"]: tag.get("value") for tag in version["tags"]}
    return [tags[f"promotion.{key}"] for key in ("decision", "reviewer", "reason")]


CHECKS = (install, wrong_input, two_runs_and_a_kill, their_results, refusals, in_a_browser, kubeflow)

if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"  # as in the pods
    os.chdir(STATE)  # away from any params.yaml
    by_name = {check.__name__: check for check in CHECKS}
    for name in sys.argv[2:] or by_name:
        print(f"== {name}", flush=True)
        by_name[name]()
